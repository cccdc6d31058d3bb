//! Initialises a plugin, and gives its functions one form whatever their version.

use std::ffi::{c_int, c_void};
use std::ops::RangeInclusive;
use std::os::fd::{AsRawFd, OwnedFd};
use std::ptr::null_mut;
use std::sync::atomic::Ordering::Acquire;
use std::sync::atomic::fence;
use std::{fmt, io};

use allring_os::pci::Location;
use allring_plugin_abi::functions::*;
use allring_plugin_abi::{
    CommConfig, Handle, NetV6, NetV7, NetV8, NetV9, NetV10, NetV11, NetV12, PTR_CUDA, PTR_DMABUF,
    PTR_HOST, Status,
};

use super::logger::{logger, text};
use crate::Nic;

pub(super) const VERSIONS: RangeInclusive<u32> = 6..=12;

/// Something of the plugin's: a context, listener, connection, registration or request.
pub(super) type PluginObject = *mut c_void;

/// A call that failed.
#[derive(Clone, Copy, Debug)]
pub(super) struct FailedCall {
    call: &'static str,
    status: Status,
}

impl fmt::Display for FailedCall {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "the plugin's {} returned {}", self.call, self.status)
    }
}

impl From<FailedCall> for io::Error {
    fn from(failure: FailedCall) -> Self {
        Self::other(failure.to_string())
    }
}

impl From<FailedCall> for String {
    fn from(failure: FailedCall) -> Self {
        failure.to_string()
    }
}

pub(super) fn check(call: &'static str, status: Status) -> Result<(), FailedCall> {
    if status == Status::SUCCESS { Ok(()) } else { Err(FailedCall { call, status }) }
}

/// Makes a call that writes an object. Null, which comes back as `None`, mostly means "call again".
fn produce(
    call: &'static str,
    make: impl FnOnce(*mut PluginObject) -> Status,
) -> Result<Option<PluginObject>, FailedCall> {
    let mut object = null_mut();
    check(call, make(&raw mut object))?;
    Ok((!object.is_null()).then_some(object))
}

enum InitFn {
    V6(InitV6),
    V10(InitV10),
    V11(InitV11),
}

enum ListenFn {
    V6(ListenV6),
    V11(ListenV11),
}

enum ConnectFn {
    V6(ConnectV6),
    V7(ConnectV7),
    V10(ConnectV10),
    V11(ConnectV11),
}

enum AcceptFn {
    V6(AcceptV6),
    V7(AcceptV7),
}

enum RegMrFn {
    V6(RegMrV6),
    V8(RegMrV8),
}

enum TransferFns {
    V6(IsendV6, IrecvV6),
    V9(IsendV9, IrecvV9),
    V10(IsendV10, IrecvV10),
}

struct PluginDevice {
    index: c_int,
    pointer_kinds: c_int,
}

/// Sizes that are passed to these must fit in a `c_int`.
pub(super) struct PluginApi {
    pub name: String,
    pub version: u32,
    /// The devices that take host memory, and at the same indices what the plugin calls them.
    pub nics: Vec<Nic>,
    devices: Vec<PluginDevice>,
    context: PluginObject,
    listen: ListenFn,
    connect: ConnectFn,
    accept: AcceptFn,
    reg_mr: RegMrFn,
    reg_mr_dma_buf: Option<RegMrDmaBuf>,
    iflush: Option<Iflush>,
    transfer: TransferFns,
    test: Test,
    pub dereg_mr: DeregMr,
    pub close_send: Close,
    pub close_recv: Close,
    pub close_listen: Close,
}

// SAFETY: NCCL too calls a plugin from many threads, on one context.
unsafe impl Send for PluginApi {}
// SAFETY: as above.
unsafe impl Sync for PluginApi {}

impl PluginApi {
    /// # Safety
    /// `table` must be a table of `version`, in a library that stays loaded.
    pub(super) unsafe fn start(version: u32, table: *const c_void) -> Result<Self, String> {
        macro_rules! required {
            ($table:ident.$function:ident) => {
                $table.$function.ok_or(concat!("its table lacks ", stringify!($function)))?
            };
        }
        macro_rules! start {
            ($Net:ty: $init:ident $listen:ident $connect:ident $accept:ident $reg_mr:ident $transfer:ident $($offload:ident)?) => {{
                // SAFETY: the caller vouches for the table.
                let table = unsafe { table.cast::<$Net>().read() };
                let mut calls = Self {
                    // SAFETY: a plugin's name is a C string.
                    name: unsafe { text(table.name) },
                    version,
                    nics: Vec::new(),
                    devices: Vec::new(),
                    context: null_mut(),
                    listen: ListenFn::$listen(required!(table.listen)),
                    connect: ConnectFn::$connect(required!(table.connect)),
                    accept: AcceptFn::$accept(required!(table.accept)),
                    reg_mr: RegMrFn::$reg_mr(required!(table.reg_mr)),
                    transfer: TransferFns::$transfer(
                        required!(table.isend),
                        required!(table.irecv),
                    ),
                    reg_mr_dma_buf: table.reg_mr_dma_buf,
                    iflush: table.iflush,
                    test: required!(table.test),
                    dereg_mr: required!(table.dereg_mr),
                    close_send: required!(table.close_send),
                    close_recv: required!(table.close_recv),
                    close_listen: required!(table.close_listen),
                };
                let get_properties = required!(table.get_properties);
                calls.context = initialise(InitFn::$init(required!(table.init)))?;
                (calls.devices, calls.nics) = list_devices(required!(table.devices), |index| {
                    let mut found = Default::default();
                    // SAFETY: the plugin is initialised, and has this device.
                    check("getProperties", unsafe { get_properties(index, &raw mut found) })?;
                    // SAFETY: both are C strings, or null.
                    let (name, path) = unsafe { (text(found.name), text(found.pci_path)) };
                    let device = PluginDevice { index, pointer_kinds: found.ptr_support };
                    // With an offload, only NCCL's own kernels can unpack what arrives in a GPU.
                    let takes_gpu_memory = found.ptr_support & (PTR_CUDA | PTR_DMABUF) != 0
                        && table.iflush.is_some() $(&& found.$offload == 0)?;
                    Ok((device, describe_nic(name, &path, found.speed_mbps, takes_gpu_memory)))
                })?;
                Ok(calls)
            }};
        }
        match version {
            6 => start!(NetV6: V6 V6 V6 V6 V6 V6),
            7 => start!(NetV7: V6 V6 V7 V7 V6 V6 net_device_type),
            8 => start!(NetV8: V6 V6 V7 V7 V8 V6 net_device_type),
            9 => start!(NetV9: V6 V6 V7 V7 V8 V9 net_device_type),
            10 => start!(NetV10: V10 V6 V10 V7 V8 V10 net_device_type),
            11 => start!(NetV11: V11 V11 V11 V7 V8 V10 net_device_type),
            _ => start!(NetV12: V11 V11 V11 V7 V8 V10 net_device_type),
        }
    }

    pub(super) fn listen(
        &self,
        nic: usize,
        handle: &mut Handle,
    ) -> Result<PluginObject, FailedCall> {
        let device = self.devices[nic].index;
        // SAFETY: the context and the device are the plugin's own.
        let listener = produce("listen", |listener| unsafe {
            match self.listen {
                ListenFn::V6(call) => call(device, handle, listener),
                ListenFn::V11(call) => call(self.context, device, handle, listener),
            }
        });
        Ok(listener?.unwrap_or_default())
    }

    /// # Safety
    /// `handle` must come from the same plugin's `listen`, and stay in place between attempts.
    pub(super) unsafe fn connect(
        &self,
        nic: usize,
        handle: &mut Handle,
    ) -> Result<Option<PluginObject>, FailedCall> {
        let (device, mut config, mut offload) =
            (self.devices[nic].index, CommConfig::UNDEFINED, null_mut());
        // SAFETY: the caller vouches for the handle.
        produce("connect", |comm| unsafe {
            match self.connect {
                ConnectFn::V6(call) => call(device, handle, comm),
                ConnectFn::V7(call) => call(device, handle, comm, &mut offload),
                ConnectFn::V10(call) => call(device, &mut config, handle, comm, &mut offload),
                ConnectFn::V11(call) => call(self.context, device, handle, comm, &mut offload),
            }
        })
    }

    /// # Safety
    /// `listener` must be open.
    pub(super) unsafe fn accept(
        &self,
        listener: PluginObject,
    ) -> Result<Option<PluginObject>, FailedCall> {
        // SAFETY: the caller vouches for the listener.
        produce("accept", |comm| unsafe {
            match self.accept {
                AcceptFn::V6(call) => call(listener, comm),
                AcceptFn::V7(call) => call(listener, comm, &mut null_mut()),
            }
        })
    }

    /// # Safety
    /// `comm` must be open, and the memory must outlive the registration.
    pub(super) unsafe fn register(
        &self,
        comm: PluginObject,
        data: *mut u8,
        len: usize,
        kind: c_int,
    ) -> Result<PluginObject, FailedCall> {
        // SAFETY: the caller vouches for the connection and the memory.
        let region = produce("regMr", |region| unsafe {
            match self.reg_mr {
                RegMrFn::V6(call) => call(comm, data.cast(), len as c_int, kind, region),
                RegMrFn::V8(call) => call(comm, data.cast(), len, kind, region),
            }
        });
        Ok(region?.unwrap_or_default())
    }

    /// # Safety
    /// As for `register`. `comm` must be on `nic`, and `dma_buf` must start with the memory.
    pub(super) unsafe fn register_on_gpu(
        &self,
        nic: usize,
        comm: PluginObject,
        data: *mut u8,
        len: usize,
        dma_buf: Option<&OwnedFd>,
    ) -> io::Result<PluginObject> {
        let takes = |kind| self.devices[nic].pointer_kinds & kind != 0;
        match (dma_buf, self.reg_mr_dma_buf) {
            (Some(dma_buf), Some(call)) if takes(PTR_DMABUF) => {
                // SAFETY: the caller vouches for the arguments.
                let region = produce("regMrDmaBuf", |region| unsafe {
                    call(comm, data.cast(), len, PTR_CUDA, 0, dma_buf.as_raw_fd(), region)
                });
                Ok(region?.unwrap_or_default())
            }
            (None, _) if takes(PTR_CUDA) => {
                // SAFETY: as above.
                Ok(unsafe { self.register(comm, data, len, PTR_CUDA) }?)
            }
            _ => Err(io::ErrorKind::Unsupported.into()),
        }
    }

    /// Makes received bytes visible to the GPU. `None` means that they already are.
    ///
    /// # Safety
    /// The bytes must lie in `region` of the receiving `comm`.
    pub(super) unsafe fn iflush(
        &self,
        comm: PluginObject,
        mut region: PluginObject,
        data: *mut u8,
        len: usize,
    ) -> Result<Option<PluginObject>, FailedCall> {
        let call =
            self.iflush.ok_or(FailedCall { call: "iflush", status: Status::INVALID_USAGE })?;
        // SAFETY: the caller vouches for the arguments, and each array has one element.
        produce("iflush", |request| unsafe {
            call(comm, 1, &mut data.cast(), &mut (len as c_int), &mut region, request)
        })
    }

    /// # Safety
    /// The bytes must lie in `region` of the sending `comm`, and stay unchanged until the request is done.
    pub(super) unsafe fn isend(
        &self,
        comm: PluginObject,
        region: PluginObject,
        data: *mut u8,
        len: usize,
    ) -> Result<Option<PluginObject>, FailedCall> {
        let data = data.cast();
        // SAFETY: the caller vouches for the arguments.
        produce("isend", |request| unsafe {
            match self.transfer {
                TransferFns::V6(call, _) => call(comm, data, len as c_int, 0, region, request),
                TransferFns::V9(call, _) => call(comm, data, len, 0, region, request),
                TransferFns::V10(call, _) => call(comm, data, len, 0, region, null_mut(), request),
            }
        })
    }

    /// # Safety
    /// The bytes must lie in `region` of the receiving `comm`, and stay untouched until the request is done.
    pub(super) unsafe fn irecv(
        &self,
        comm: PluginObject,
        mut region: PluginObject,
        data: *mut u8,
        mut len: usize,
    ) -> Result<Option<PluginObject>, FailedCall> {
        let (data, tag, region) = (&mut data.cast(), &mut 0, &mut region);
        // SAFETY: the caller vouches for the arguments, and each array has one element.
        produce("irecv", |request| unsafe {
            match self.transfer {
                TransferFns::V6(_, call) => {
                    call(comm, 1, data, &mut (len as c_int), tag, region, request)
                }
                TransferFns::V9(_, call) => call(comm, 1, data, &mut len, tag, region, request),
                TransferFns::V10(_, call) => {
                    call(comm, 1, data, &mut len, tag, region, &mut null_mut(), request)
                }
            }
        })
    }

    /// # Safety
    /// `request` must be a flush, or the oldest of its connection, and not have been reported done.
    pub(super) unsafe fn test(&self, request: PluginObject) -> Result<Option<Done>, FailedCall> {
        // There is room for the sizes of a whole grouped receive, as NCCL gives.
        let (mut done, mut sizes) = (0, [-1; 8]);
        // SAFETY: the caller vouches for the request.
        check("test", unsafe { (self.test)(request, &mut done, sizes.as_mut_ptr()) })?;
        // A plugin's thread may have signalled through a plain flag.
        fence(Acquire);
        Ok((done != 0).then(|| Done { len: sizes[0].try_into().ok() }))
    }
}

/// A finished request.
pub(super) struct Done {
    /// Not every plugin reports it.
    pub len: Option<usize>,
}

/// Returns the context, which is null before version 11.
fn initialise(init: InitFn) -> Result<PluginObject, FailedCall> {
    extern "C" fn no_profiler(
        _: *mut PluginObject,
        _: c_int,
        _: PluginObject,
        _: i64,
        _: PluginObject,
    ) -> Status {
        Status::SUCCESS
    }
    let mut config = CommConfig::UNDEFINED;
    // SAFETY: the callbacks have the types that the interface asks for, and last for ever.
    let context = produce("init", |context| unsafe {
        match init {
            InitFn::V6(call) => call(logger()),
            InitFn::V10(call) => call(logger(), Some(no_profiler)),
            InitFn::V11(call) => call(context, 0, &mut config, logger(), Some(no_profiler)),
        }
    });
    Ok(context?.unwrap_or_default())
}

fn describe_nic(name: String, pci_path: &str, megabits: c_int, takes_gpu_memory: bool) -> Nic {
    let (location, megabits) = (Location::of_path(pci_path.as_ref()), megabits.max(0) as u32);
    let description = format!("{name} ({megabits} Mb/s)");
    Nic { name, description, kind: 0, routable: true, megabits, location, takes_gpu_memory }
}

/// Those that take host memory.
fn list_devices(
    devices: Devices,
    describe: impl Fn(c_int) -> Result<(PluginDevice, Nic), FailedCall>,
) -> Result<(Vec<PluginDevice>, Vec<Nic>), String> {
    let (mut count, mut usable, mut nics) = (0, Vec::new(), Vec::<Nic>::new());
    // SAFETY: the plugin is initialised.
    check("devices", unsafe { devices(&mut count) })?;
    for index in 0..count {
        let (device, mut nic) = describe(index)?;
        if device.pointer_kinds & PTR_HOST != 0 {
            // The ports of one card may share its name.
            if nics.iter().any(|earlier| earlier.name == nic.name) {
                nic.name = format!("{}#{index}", nic.name);
            }
            usable.push(device);
            nics.push(nic);
        }
    }
    match count {
        ..=0 => Err("it found no device".into()),
        _ if nics.is_empty() => Err(format!("none of its {count} devices takes host memory")),
        _ => Ok((usable, nics)),
    }
}
