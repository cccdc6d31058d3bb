//! The versioned structures that callers pass. Each is read as far as both the caller and we know it.

use std::ffi::{CStr, c_char, c_int, c_void};
use std::num::NonZeroUsize;
use std::time::Duration;

use allring_base::variables::{self, parse_switch};

use crate::status::NcclError;

const MAGIC: u32 = 0xcafe_beef;
const UNSET: c_int = c_int::MIN;

#[derive(Clone, Copy, Default)]
#[repr(C)]
pub(crate) struct Header {
    size: usize,
    magic: u32,
    version: u32,
}

impl Header {
    /// Returns the size of the caller's structure.
    ///
    /// # Safety
    /// `start` must point to a header.
    pub(crate) unsafe fn check(start: *const Self) -> Result<usize, NcclError> {
        // SAFETY: the caller vouches for the pointer.
        let Self { size, magic, .. } = unsafe { start.read_unaligned() };
        match magic == MAGIC && size >= size_of::<Self>() {
            true => Ok(size),
            false => Err(NcclError::argument("the structure was not set up with its initialiser")),
        }
    }
}

/// Overwrites as much of `value` as the caller has given, which is nothing for a null pointer.
///
/// # Safety
/// `T` must be plain data that starts with a header, and `from` must be null or as long as its header says.
unsafe fn read<T>(from: *const T, mut value: T) -> Result<T, NcclError> {
    if !from.is_null() {
        // SAFETY: the caller vouches for both.
        unsafe {
            let size = Header::check(from.cast())?.min(size_of::<T>());
            (&raw mut value).cast::<u8>().copy_from_nonoverlapping(from.cast(), size);
        }
    }
    Ok(value)
}

fn check_blocks([min, max]: [c_int; 2]) -> Result<(), NcclError> {
    match [min, max].iter().any(|&count| count != UNSET && count <= 0) || max != UNSET && min > max
    {
        true => Err(NcclError::argument("minCTAs and maxCTAs must be above zero, and in order")),
        false => Ok(()),
    }
}

/// The start of `ncclConfig_t`. The rest are hints for NCCL's own transports.
#[repr(C)]
pub(crate) struct Config {
    header: Header,
    blocking: c_int,
    cluster_size: c_int,
    blocks: [c_int; 2],
    network: *const c_char,
    network_hints: [c_int; 2],
    name: *const c_char,
}

/// The fields of a config that have an effect.
#[derive(Clone, Copy)]
pub(crate) struct ParsedConfig {
    pub blocking: bool,
    /// Unset where a variable sets it, which wins.
    pub max_blocks: Option<usize>,
}

impl ParsedConfig {
    pub(crate) const DEFAULT: Self = Self { blocking: true, max_blocks: None };
}

impl Config {
    const UNSET: Self = Self {
        header: Header { size: 0, magic: 0, version: 0 },
        blocking: UNSET,
        cluster_size: UNSET,
        blocks: [UNSET; 2],
        network: std::ptr::null(),
        network_hints: [UNSET; 2],
        name: std::ptr::null(),
    };

    /// As NCCL does, leaves unset the fields that are newer than the caller's version.
    ///
    /// # Safety
    /// `config` must be null or as long as its header says.
    unsafe fn read(config: *const Self) -> Result<Self, NcclError> {
        // SAFETY: the caller's requirements are the same.
        let config = unsafe { read(config, Self::UNSET) }?;
        Ok(match config.header.version {
            ..21_400 => Self::UNSET,
            21_400..21_700 => Self { blocking: config.blocking, ..Self::UNSET },
            _ => config,
        })
    }

    /// # Safety
    /// `config` must be null or as long as its header says, and its name must be null or terminated.
    pub(crate) unsafe fn name(config: *const Self) -> Result<Option<String>, NcclError> {
        // SAFETY: the caller vouches for both.
        unsafe {
            let Self { name, .. } = Self::read(config)?;
            Ok((!name.is_null()).then(|| CStr::from_ptr(name).to_string_lossy().into()))
        }
    }

    /// The network that it asks for, unless `NCCL_NET` overrides that.
    ///
    /// # Safety
    /// As for [`name`](Self::name).
    pub(crate) unsafe fn net(config: *const Self) -> Result<Option<String>, NcclError> {
        let is_overridden = variables::NET.text()?.is_some();
        // SAFETY: the caller vouches for both.
        unsafe {
            let Self { network, .. } = Self::read(config)?;
            let is_used = !network.is_null() && !is_overridden;
            Ok(is_used.then(|| CStr::from_ptr(network).to_string_lossy().into()))
        }
    }

    /// Checks a config and parses it. Fields that it leaves unset come from `defaults`.
    ///
    /// # Safety
    /// `config` must be null or as long as its header says.
    pub(crate) unsafe fn parse(
        config: *const Self,
        defaults: ParsedConfig,
    ) -> Result<ParsedConfig, NcclError> {
        // SAFETY: the caller's requirements are the same.
        let Self { blocking, blocks, .. } = unsafe { Self::read(config) }?;
        check_blocks(blocks)?;
        let chosen = match blocking {
            UNSET => defaults.blocking,
            0 | 1 => blocking == 1,
            _ => {
                return Err(NcclError::argument(format!(
                    "the config's blocking is {blocking}, not 0 or 1"
                )));
            }
        };
        let blocking = variables::COMM_BLOCKING.read(parse_switch)?;
        let max_blocks = match variables::MAX_CTAS.read(str::parse::<NonZeroUsize>)? {
            Some(_) => None,
            None => usize::try_from(blocks[1]).ok().or(defaults.max_blocks),
        };
        Ok(ParsedConfig { blocking: blocking.unwrap_or(chosen), max_blocks })
    }
}

/// `ncclCollConfig_t`.
#[repr(C)]
pub(crate) struct CallConfig {
    header: Header,
    extensions: *const c_void,
    blocks: [c_int; 2],
    block_hints: [c_int; 2],
    algorithms: *const c_char,
    forces_algorithms: c_int,
    block_policy: c_int,
    profiler_tag: u64,
    launch_event: *const c_void,
}

impl CallConfig {
    /// Returns its limit on thread blocks, and refuses what else is more than a hint.
    ///
    /// # Safety
    /// `config` must be null or as long as its header says, and its text must be null or terminated.
    #[inline]
    pub(crate) unsafe fn parse(config: *const Self) -> Result<Option<NonZeroUsize>, NcclError> {
        // SAFETY: all zeros is a valid value, and the caller vouches for the rest.
        let config = unsafe { read(config, Self { blocks: [UNSET; 2], ..std::mem::zeroed() }) }?;
        // SAFETY: as above.
        let selects = !config.algorithms.is_null()
            && !unsafe { CStr::from_ptr(config.algorithms) }.is_empty();
        if selects && config.forces_algorithms != 0 {
            return Err(NcclError::usage(
                "allring has none of the algorithms that algSelection can force",
            ));
        }
        if !config.launch_event.is_null() {
            return Err(NcclError::usage("allring does not provide launchCompletionEvent"));
        }
        check_blocks(config.blocks)?;
        Ok(usize::try_from(config.blocks[1]).ok().and_then(NonZeroUsize::new))
    }
}

/// `ncclEncryptionConfig_t`.
#[repr(C)]
pub(crate) struct EncryptionConfig {
    header: Header,
    mode: c_int,
    key: *const c_char,
}

impl EncryptionConfig {
    /// The pre-shared key, or `None` for no encryption.
    ///
    /// # Safety
    /// `config` must be null or as long as its header says, and its key must be null or terminated.
    pub(crate) unsafe fn key(config: *const Self) -> Result<Option<Vec<u8>>, NcclError> {
        let unset = Self { header: Header::default(), mode: UNSET, key: std::ptr::null() };
        // SAFETY: the caller vouches for the structure.
        match unsafe { read(config, unset) }? {
            Self { mode: 0, .. } => Ok(None),
            Self { mode: 1, key, .. } if !key.is_null() => {
                // SAFETY: and for its text.
                Ok(Some(unsafe { CStr::from_ptr(key) }.to_bytes().into()))
            }
            _ => Err(NcclError::argument(
                "it needs a config with the mode NONE, or with PSK and a psk",
            )),
        }
    }
}

/// `ncclSimInfo_t`.
#[repr(C)]
pub(crate) struct Estimate {
    header: Header,
    microseconds: f32,
}

impl Estimate {
    /// # Safety
    /// `estimate` must be null, or as long as its header says.
    pub(crate) unsafe fn write(estimate: *mut Self, time: Duration) -> Result<(), NcclError> {
        const MAGIC: u32 = 0x7468_5283;
        // SAFETY: the caller vouches for the header, and so for the rest.
        match unsafe { estimate.cast::<Header>().as_ref() } {
            Some(&Header { size, magic: MAGIC, .. }) if size >= size_of::<Self>() => {
                // SAFETY: as above.
                unsafe { (*estimate).microseconds = time.as_secs_f32() * 1e6 };
                Ok(())
            }
            _ => Err(NcclError::argument(
                "the structure is null, or was not set up with its initialiser",
            )),
        }
    }
}
