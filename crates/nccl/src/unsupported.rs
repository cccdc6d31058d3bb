//! Functions that clients import, and so must exist for them to load, but that allring does not provide.

use crate::status::{Failure, guard};

/// They read no arguments, so they need not declare any.
macro_rules! unsupported {
    ($($feature:literal: $($name:ident)*;)*) => {$($(
        export! {
            fn $name() {
                Err::<(), _>(Failure::usage(concat!("allring does not provide ", $feature)))
            }
        }
    )*)*};
}

unsupported! {
    "the device-side API": ncclDevCommCreate ncclDevCommDestroy ncclGetLsaDevicePointer
        ncclGetLsaMultimemDevicePointer ncclGetMultimemDeviceLeInfo ncclGetPeerDeviceLeInfo
        ncclGetPeerDevicePointer;
    "one-sided signals": ncclPutSignal ncclSignal ncclWaitSignal;
    "growing a communicator": ncclCommGetUniqueId ncclCommGrow;
    "suspending a communicator": ncclCommSuspend ncclCommResume ncclCommMemStats;
    "encryption": ncclSetEncryption;
    "NCCL's parameter table": ncclParamBind ncclParamGet ncclParamGetAllParameterKeys ncclParamGetParameter
        ncclParamGetStr ncclParamGetI8 ncclParamGetI16 ncclParamGetI32 ncclParamGetI64 ncclParamGetU8
        ncclParamGetU16 ncclParamGetU32 ncclParamGetU64;
}

twins! {
    fn ncclParamDumpAll() -> () {
        guard("ncclParamDumpAll", || Err::<(), _>(Failure::usage("allring does not provide NCCL's parameter table")));
    }
}
