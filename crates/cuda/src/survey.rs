//! What CUDA this machine has, and what connects its GPUs.

use std::ffi::CStr;

use allring_base::InternalError;
use allring_os::pci::{Location, SYSFS};
use sys::CUdevice_attribute as Attribute;

use crate::devices;
pub use crate::driver::release as driver_version;
use crate::driver::{cu, sys};
use crate::gpu::{Gpu, GpuInfo};

pub struct GpuFacts {
    pub name: String,
    /// 90 for sm_90.
    pub architecture: i32,
    pub memory_bytes: usize,
    /// The other GPUs whose memory this one cannot use.
    pub out_of_reach: Vec<usize>,
}

pub fn has_driver() -> bool {
    // SAFETY: only tries to load NVIDIA's library.
    unsafe { sys::is_culib_present() }
}

/// The GPUs that this process sees, by ordinal. It makes no context and compiles nothing.
pub fn gpus() -> Result<Vec<GpuFacts>, InternalError> {
    let devices = devices::all()?;
    devices.iter().map(|&device| examine(device, &devices)).collect()
}

fn examine(device: sys::CUdevice, all: &[sys::CUdevice]) -> Result<GpuFacts, InternalError> {
    let (mut name, mut major, mut minor, mut memory_bytes) = ([0u8; 128], 0, 0, 0);
    // SAFETY: each call writes the value that it is given room for.
    unsafe {
        cu!(cuDeviceGetName(name.as_mut_ptr().cast(), name.len() as i32, device))?;
        cu!(cuDeviceTotalMem_v2(&mut memory_bytes, device))?;
        for (value, attribute) in [
            (&mut major, Attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR),
            (&mut minor, Attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR),
        ] {
            cu!(cuDeviceGetAttribute(value, attribute, device))?;
        }
    }
    let mut out_of_reach = Vec::new();
    for (ordinal, &peer) in all.iter().enumerate() {
        out_of_reach.extend((!devices::can_reach(device, peer)?).then_some(ordinal));
    }
    let name = CStr::from_bytes_until_nul(&name).unwrap_or_default().to_string_lossy().into_owned();
    Ok(GpuFacts { name, architecture: 10 * major + minor, memory_bytes, out_of_reach })
}

/// The name of what connects two GPUs of a host, and its rated GB/s each way.
pub fn connection(gpu: &Gpu, peer: &GpuInfo) -> (&'static str, Option<f64>) {
    if gpu.info.uuid == peer.uuid {
        return ("same-gpu", None);
    }
    if devices::has_nvlink_to(gpu.device, peer.uuid) {
        let architecture = examine(gpu.device, &[]).map_or(0, |facts| facts.architecture);
        let rated = match architecture {
            // Most V100s are in a mesh, where a pair may have one link.
            70 => Some(25.0),
            80 => Some(300.0),
            90 => Some(450.0),
            100..110 => Some(900.0),
            _ => None,
        };
        return ("nvlink", rated);
    }
    let [own, theirs] = [gpu.info.address, peer.address]
        .map(|address| Location::of_address(SYSFS.as_ref(), address)?.link_bandwidth());
    ("pcie", own.zip(theirs).map(|(own, theirs)| own.min(theirs)))
}
