//! Functions that allring does not provide. Without them a client would not load, or would find NVIDIA's and give
//! them our handles.

use std::ffi::c_int;

use crate::status::{NcclError, guard};

/// They read no arguments, so they need not declare any.
macro_rules! unsupported {
    ($($feature:literal: $($name:ident)*;)*) => {$($(
        export! {
            fn $name() {
                Err::<(), _>(NcclError::usage(concat!("allring does not provide ", $feature)))
            }
        }
    )*)*};
}

unsupported! {
    "the device-side API": ncclDevCommCreate ncclDevCommDestroy ncclGetLsaDevicePointer
        ncclGetLsaMultimemDevicePointer ncclGetMultimemDeviceLeInfo ncclGetPeerDeviceLeInfo
        ncclGetPeerDevicePointer ncclGetCftDeviceLeInfo ncclGetMultimemDevicePointer
        ncclGinBarrierCreateRequirement ncclGinInboxA2ACreateRequirement ncclGinOutboxCreateRequirement
        ncclLLA2ACreateRequirement ncclLsaBarrierCreateRequirement;
    "NCCL's parameter table": ncclParamBind ncclParamGet ncclParamGetAllParameterKeys ncclParamGetParameter
        ncclParamGetStr ncclParamGetI8 ncclParamGetI16 ncclParamGetI32 ncclParamGetI64 ncclParamGetU8
        ncclParamGetU16 ncclParamGetU32 ncclParamGetU64;
}

export_with_pnccl! {
    fn ncclParamDumpAll() -> () {
        guard("ncclParamDumpAll", || Err::<(), _>(NcclError::usage("allring does not provide NCCL's parameter table")));
    }

    /// It returns a count, and no code.
    fn ncclLLA2ACalcSlots() -> c_int {
        guard("ncclLLA2ACalcSlots", || Err::<(), _>(NcclError::usage("allring does not provide the device-side API")));
        0
    }
}
