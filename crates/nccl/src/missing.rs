//! Functions that clients import, and so must exist for them to load, but that allring does not provide.

use crate::status::{Failure, guard};

/// They read no arguments, so they need not declare any.
macro_rules! missing {
    ($($name:ident)*) => {$(
        #[unsafe(no_mangle)]
        extern "C" fn $name() -> std::ffi::c_int {
            guard(|| Err(Failure::usage(concat!("allring does not provide ", stringify!($name)))))
        }
    )*};
}

missing! {
    ncclAllGatherConfig ncclAllReduceConfig ncclAlltoAllConfig ncclBroadcastConfig
    ncclCommGetUniqueId ncclCommGrow ncclCommInitAll ncclCommInitRankScalable ncclCommMemStats
    ncclCommQueryProperties ncclCommResume ncclCommRevoke ncclCommShrink ncclCommSuspend
    ncclCommWindowDeregister ncclCommWindowRegister ncclDevCommCreate ncclDevCommDestroy
    ncclGather ncclGatherConfig ncclGetLsaDevicePointer ncclGetLsaMultimemDevicePointer
    ncclGetMultimemDeviceLeInfo ncclGetPeerDeviceLeInfo ncclGetPeerDevicePointer
    ncclGroupSimulateEnd ncclMemAlloc ncclMemFree ncclPutSignal ncclRedOpCreatePreMulSum
    ncclRedOpDestroy ncclReduceConfig ncclReduceScatterConfig ncclResetDebugInit ncclSetEncryption
    ncclSignal ncclWaitSignal ncclWinGetUserPtr
}
