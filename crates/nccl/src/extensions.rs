//! The calls that NCCL lacks. include/allring.h declares them.

use std::ffi::{c_int, c_void};
use std::ptr;

use allring::{Buffers, Call, DataType, RmsNorm};
use allring_base::Collective;

use crate::calls::{CallArguments, PlacedCall, Placement};
use crate::group;
use crate::handle::NcclHandle;
use crate::operators::data_type;
use crate::status::{NcclError, guard};

const NONE: (*const c_void, usize) = (ptr::null(), 0);

/// `allringRmsNorm_t`.
#[derive(Clone, Copy)]
#[repr(C)]
struct NormArguments {
    residual: *const c_void,
    weight: *const c_void,
    hidden: usize,
    epsilon: f32,
    per_row: c_int,
    quantized: *const c_void,
    scales: *const c_void,
}

/// # Safety
/// As for [`Placement::buffers`], with an input of `input_type`.
unsafe fn buffers(call: &PlacedCall, input_type: DataType) -> Result<Buffers<'static>, NcclError> {
    let PlacedCall { placement, data_type, spans: [input, output], .. } = *call;
    // SAFETY: the caller's requirements are the same.
    unsafe {
        if input_type == data_type {
            return Ok(placement.buffers(data_type, [input, output]));
        }
        let from = placement.buffers(input_type, [input, NONE]);
        Ok(Buffers::narrowing(from, placement.buffers(data_type, [NONE, output]))?)
    }
}

impl NormArguments {
    /// # Safety
    /// The arrays must be valid for that many rows, until the call has ended.
    unsafe fn describe(
        self,
        placement: Placement,
        data_type: DataType,
        rows: usize,
    ) -> RmsNorm<'static> {
        let len = rows.saturating_mul(self.hidden);
        // SAFETY: the caller's requirements are the same.
        let array =
            |data_type, start, len| unsafe { placement.buffers(data_type, [(start, len); 2]) };
        let (residual, weight) =
            (array(data_type, self.residual, len), array(data_type, self.weight, self.hidden));
        let (norm, quantized) = (
            RmsNorm::new(residual, weight, self.epsilon),
            array(DataType::F8E4M3, self.quantized, len),
        );
        match self.per_row {
            _ if self.quantized.is_null() => norm,
            0 => norm.quantize(quantized, array(DataType::F32, self.scales, 1)),
            _ => norm.quantize_per_row(quantized, array(DataType::F32, self.scales, rows)),
        }
    }
}

#[unsafe(export_name = "allringAllReduceRmsNorm")]
unsafe extern "C" fn all_reduce_rms_norm(
    input: *const c_void,
    output: *mut c_void,
    rows: usize,
    input_type: c_int,
    output_type: c_int,
    norm: *const NormArguments,
    handle: NcclHandle,
    stream: *mut c_void,
) -> c_int {
    let describe = || {
        // SAFETY: the C caller vouches for the pointers and the stream.
        let norm =
            *unsafe { norm.as_ref() }.ok_or_else(|| NcclError::argument("the norm is null"))?;
        let (collective, count, config) =
            (Collective::AllReduceRmsNorm, rows.saturating_mul(norm.hidden), ptr::null());
        let arguments = CallArguments {
            collective,
            input,
            output,
            count,
            data_type: output_type,
            operator: 0,
            root: 0,
            handle,
            stream,
            config,
        };
        // SAFETY: as above.
        unsafe {
            arguments.describe(|call| {
                let norm = norm.describe(call.placement, call.data_type, rows);
                Ok(Call::all_reduce_rms_norm(buffers(&call, data_type(input_type)?)?, norm))
            })
        }
    };
    guard("allringAllReduceRmsNorm", || group::post(describe()))
}

macro_rules! narrowing {
    ($($name:literal $function:ident $collective:ident;)*) => {$(
        #[unsafe(export_name = $name)]
        unsafe extern "C" fn $function(
            input: *const c_void,
            output: *mut c_void,
            count: usize,
            data_type: c_int,
            operator: c_int,
            handle: NcclHandle,
            stream: *mut c_void,
        ) -> c_int {
            let (collective, config) = (Collective::$collective, ptr::null());
            let arguments = CallArguments { collective, input, output, count, data_type, operator, root: 0, handle, stream, config };
            // SAFETY: the C caller vouches for the pointers and the stream.
            let describe = || unsafe {
                arguments.describe(|call| Ok(Call::$function(buffers(&call, DataType::F32)?, call.op)))
            };
            guard($name, || group::post(describe()))
        }
    )*};
}

narrowing! {
    "allringAllReduceNarrow" all_reduce AllReduce;
    "allringReduceScatterNarrow" reduce_scatter ReduceScatter;
}
