//! A GPU's primary context, with the kernels loaded.

use std::collections::HashMap;
use std::ffi::{CStr, CString, c_void};
use std::marker::PhantomData;
use std::ptr;

use allring_base::{DataType, InternalError};
use serde::{Deserialize, Serialize};
use sys::CUdevice_attribute as Attribute;

use crate::abi::{
    CollectiveParams, FusedParams, NormParams, OneSidedParams, P2pParams, PostParams, RetireParams,
    ScheduleParams, StoreParams, THREADS,
};
use crate::devices::{self, read_attribute};
use crate::driver::{self, RelaxedCapture, cu, fault, sys};
use crate::kernels;

/// What the other ranks need to know about a rank's GPU.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct GpuInfo {
    pub uuid: u128,
    /// Its PCI domain, bus and device.
    pub address: u64,
    /// Equal for GPUs that their driver says can map each other.
    pub island: u64,
    /// Its number in the rank's process.
    pub ordinal: usize,
    pub multiprocessors: usize,
    pub l2_bytes: usize,
    /// Whether MPS lets it run several processes' kernels at once.
    pub mps: bool,
    /// Whether the process runs one kernel at a time.
    pub launch_blocking: bool,
    /// Whether its memory can be shared by descriptor.
    pub shareable: bool,
}

pub struct Gpu {
    pub info: GpuInfo,
    pub(crate) device: sys::CUdevice,
    context: sys::CUcontext,
    pub(crate) collective: Kernel<CollectiveParams>,
    pub(crate) small_collective: Kernel<CollectiveParams>,
    pub(crate) staged_collective: Kernel<CollectiveParams>,
    pub(crate) collectives: Kernel<FusedParams>,
    pub(crate) transfers: Kernel<P2pParams>,
    pub(crate) scheduled: Kernel<ScheduleParams>,
    /// By the type and the stripes that they are for.
    pub(crate) fused: HashMap<(DataType, usize), Kernel<CollectiveParams>>,
    pub(crate) short_rms_norm: Kernel<NormParams>,
    pub(crate) rms_norm: Kernel<NormParams>,
    pub(crate) put_signal: Kernel<OneSidedParams>,
    pub(crate) wait_signal: Kernel<OneSidedParams>,
    pub(crate) retire_windows: Kernel<RetireParams>,
    pub(crate) store_words: Kernel<StoreParams>,
    pub(crate) post_semaphores: Kernel<PostParams>,
    /// Whether a collective's launch can overlap the end of the kernel before it.
    pub(crate) launches_early: bool,
    /// Whether a fault in its context is known to hit no other process, which under MPS it does.
    pub(crate) faults_alone: bool,
}

// SAFETY: the driver's handles work from any thread.
unsafe impl Send for Gpu {}
// SAFETY: as above.
unsafe impl Sync for Gpu {}

impl Gpu {
    pub(crate) fn open(ordinal: usize) -> Result<Self, InternalError> {
        let _relaxed = RelaxedCapture::enter().ok();
        let (mut device, mut context, mut name) = (0, ptr::null_mut(), [0u8; 128]);
        // SAFETY: each call writes the value that it is given room for.
        unsafe {
            cu!(cuDeviceGet(&mut device, ordinal as i32))?;
            cu!(cuDeviceGetName(name.as_mut_ptr().cast(), name.len() as i32, device))?;
            cu!(cuDevicePrimaryCtxRetain(&mut context, device))?;
        }
        let name =
            CStr::from_bytes_until_nul(&name).unwrap_or_default().to_string_lossy().into_owned();
        let attribute = |attribute| read_attribute(device, attribute as u32);
        let architecture = 10 * attribute(Attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR)
            + attribute(Attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR);
        if architecture < kernels::MIN_ARCHITECTURE {
            return Err(fault(format!(
                "the {name} is sm_{architecture}, and sm_70 is the oldest that works"
            )));
        }
        /// `CU_DEVICE_ATTRIBUTE_MPS_ENABLED`, which drivers before 12.3 do not know.
        const MPS_ENABLED: u32 = 133;
        let info = GpuInfo {
            uuid: devices::uuid(device)?,
            address: devices::address(device),
            island: devices::island(device)?,
            ordinal,
            multiprocessors: attribute(Attribute::CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT)
                as usize,
            l2_bytes: attribute(Attribute::CU_DEVICE_ATTRIBUTE_L2_CACHE_SIZE) as usize,
            mps: read_attribute(device, MPS_ENABLED) != 0,
            launch_blocking: std::env::var("CUDA_LAUNCH_BLOCKING")
                .is_ok_and(|value| value.trim() == "1"),
            shareable: attribute(
                Attribute::CU_DEVICE_ATTRIBUTE_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR_SUPPORTED,
            ) != 0,
        };

        let image = kernels::image(architecture, driver::release()?)?;
        let _current = ContextGuard::enter(context)?;
        let mut module = ptr::null_mut();
        // SAFETY: the image is NVRTC's output, whole.
        unsafe { cu!(cuModuleLoadData(&mut module, image.as_ptr().cast())) }?;
        let collective = Kernel::find(module, c"collective")?;
        // The kernel waits for the one before it only if it was compiled for Hopper or later, and
        // older drivers cannot capture such a launch.
        let launches_early = collective.architecture()? >= 90 && driver::load()? >= 12_030;
        let mut fused = HashMap::new();
        for data_type in [DataType::Bf16, DataType::F16, DataType::F32] {
            for stripes in [2, 4, 8] {
                let name =
                    CString::new(format!("fused_{data_type}_{stripes}")).expect("it has no NUL");
                fused.insert((data_type, stripes), Kernel::find(module, &name)?);
            }
        }
        Ok(Self {
            info,
            device,
            context,
            collective,
            small_collective: Kernel::find(module, c"small_collective")?,
            staged_collective: Kernel::find(module, c"staged_collective")?,
            collectives: Kernel::find(module, c"collectives")?,
            transfers: Kernel::find(module, c"transfers")?,
            scheduled: Kernel::find(module, c"scheduled")?,
            fused,
            short_rms_norm: Kernel::find(module, c"short_rms_norm")?,
            rms_norm: Kernel::find(module, c"rms_norm")?,
            put_signal: Kernel::find(module, c"put_signal")?,
            wait_signal: Kernel::find(module, c"wait_signal")?,
            retire_windows: Kernel::find(module, c"retire_windows")?,
            store_words: Kernel::find(module, c"store_words")?,
            post_semaphores: Kernel::find(module, c"post_semaphores")?,
            launches_early,
            faults_alone: !info.mps && driver::load()? >= 12_030,
        })
    }

    /// Makes the context current on this thread, until the result is dropped.
    #[inline]
    pub(crate) fn enter(&self) -> Result<ContextGuard, InternalError> {
        ContextGuard::enter(self.context)
    }

    /// Runs foreign code that may call CUDA, even to allocate while a stream is being captured.
    pub fn with_context(&self, work: &mut dyn FnMut()) {
        // If the driver has failed, so will those calls.
        let _entered = (RelaxedCapture::enter(), self.enter());
        work();
    }

    /// Whether a NIC could be let into its memory.
    pub fn supports_rdma(&self) -> bool {
        let attribute = Attribute::CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_SUPPORTED;
        read_attribute(self.device, attribute as u32) != 0
    }

    /// Lets our kernels use the plain allocations of `other`, and says whether that worked.
    pub(crate) fn enable_access_to(&self, other: &Self) -> bool {
        use sys::CUresult::{CUDA_ERROR_PEER_ACCESS_ALREADY_ENABLED, CUDA_SUCCESS};
        // SAFETY: both contexts live for ever.
        let enable = |_| unsafe { sys::cuCtxEnablePeerAccess(other.context, 0) };
        ptr::eq(self, other)
            || matches!(
                self.enter().map(enable),
                Ok(CUDA_SUCCESS | CUDA_ERROR_PEER_ACCESS_ALREADY_ENABLED)
            )
    }
}

pub(crate) struct ContextGuard {
    pushed: bool,
    _one_thread: PhantomData<*const ()>,
}

impl ContextGuard {
    #[inline]
    fn enter(context: sys::CUcontext) -> Result<Self, InternalError> {
        let mut current = ptr::null_mut();
        // SAFETY: the context lives for ever.
        unsafe {
            cu!(cuCtxGetCurrent(&mut current))?;
            if current != context {
                cu!(cuCtxPushCurrent_v2(context))?;
            }
        }
        Ok(Self { pushed: current != context, _one_thread: PhantomData })
    }
}

impl Drop for ContextGuard {
    #[inline]
    fn drop(&mut self) {
        if self.pushed {
            // SAFETY: pops what `enter` pushed.
            let _ = unsafe { sys::cuCtxPopCurrent_v2(&mut ptr::null_mut()) };
        }
    }
}

/// How a kernel is launched.
#[derive(Clone, Copy)]
pub(crate) struct Grid {
    pub blocks: u32,
    pub shared_bytes: u32,
    /// Whether it may start while the kernel before it is ending, and wait for that one itself.
    pub early: bool,
}

impl Grid {
    pub(crate) fn of(blocks: u32) -> Self {
        Self { blocks, shared_bytes: 0, early: false }
    }
}

/// A kernel whose one parameter is a `P`.
pub(crate) struct Kernel<P>(sys::CUfunction, PhantomData<P>);

impl<P> Kernel<P> {
    fn find(module: sys::CUmodule, name: &CStr) -> Result<Self, InternalError> {
        let mut function = ptr::null_mut();
        // SAFETY: the module is loaded, and is never unloaded.
        unsafe { cu!(cuModuleGetFunction(&mut function, module, name.as_ptr())) }
            .map(|()| Self(function, PhantomData))
    }

    /// The architecture that its source was compiled for.
    fn architecture(&self) -> Result<i32, InternalError> {
        let (mut version, asked) = (0, sys::CUfunction_attribute::CU_FUNC_ATTRIBUTE_PTX_VERSION);
        // SAFETY: writes one integer.
        unsafe { cu!(cuFuncGetAttribute(&mut version, asked, self.0)) }.map(|()| version)
    }

    /// # Safety
    /// The context must be current, and the stream and all that `parameter` points to must be valid
    /// until the kernel has run.
    #[inline]
    pub(crate) unsafe fn launch(
        &self,
        parameter: &P,
        grid: Grid,
        stream: sys::CUstream,
    ) -> Result<(), InternalError> {
        let mut parameters = [ptr::from_ref(parameter).cast_mut().cast::<c_void>()];
        let mut early = sys::CUlaunchAttribute {
            id: sys::CUlaunchAttributeID::CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION,
            pad: [0; _],
            value: sys::CUlaunchAttributeValue { programmaticStreamSerializationAllowed: 1 },
        };
        let config = sys::CUlaunchConfig {
            gridDimX: grid.blocks,
            gridDimY: 1,
            gridDimZ: 1,
            blockDimX: THREADS,
            blockDimY: 1,
            blockDimZ: 1,
            sharedMemBytes: grid.shared_bytes,
            hStream: stream,
            attrs: &mut early,
            numAttrs: grid.early.into(),
        };
        // SAFETY: the driver copies the parameter, and the caller vouches for the rest.
        unsafe { cu!(cuLaunchKernelEx(&config, self.0, parameters.as_mut_ptr(), ptr::null_mut())) }
    }
}
