//! The arguments of the norm in a fused all-reduce, and their checks.

use std::ops::Range;

use allring_base::{InternalError, NormArgs};

use crate::buffers::BufferSpan;
use crate::validation::{require, require_in_memory};
use crate::{Buffers, DataType};

/// What [`Call::all_reduce_rms_norm`](crate::Call::all_reduce_rms_norm) does after the sum. Each array is on the host or
/// on the stream, as the call's are, and none may overlap another.
///
/// ```
/// # use allring::{Call, RmsNorm};
/// # let comm = &allring::Communicator::local(1)?[0];
/// let (mut data, mut residual, weight) = ([1.0f32; 8], [2.0f32; 8], [0.5f32; 4]);
/// comm.run(Call::all_reduce_rms_norm(&mut data, RmsNorm::new(&mut residual, &weight, 0.0)))?;
/// assert_eq!((data, residual), ([0.5; 8], [3.0; 8]));
/// # Ok::<(), allring::Error>(())
/// ```
#[derive(Debug)]
pub struct RmsNorm<'a> {
    residual: Buffers<'a>,
    weight: Buffers<'a>,
    epsilon: f32,
    /// With the scales, and whether each row has its own.
    quantized: Option<(Buffers<'a>, Buffers<'a>, bool)>,
}

impl<'a> RmsNorm<'a> {
    /// Both have the type of the call's output. The residual is as long as that, and is updated. The weight is one row.
    pub fn new(
        residual: impl Into<Buffers<'a>>,
        weight: impl Into<Buffers<'a>>,
        epsilon: f32,
    ) -> Self {
        Self { residual: residual.into(), weight: weight.into(), epsilon, quantized: None }
    }

    /// Also stores the result over `scale`, which is one f32, in `output` as [`F8E4M3`](crate::F8E4M3).
    #[must_use]
    pub fn quantize(self, output: impl Into<Buffers<'a>>, scale: impl Into<Buffers<'a>>) -> Self {
        Self { quantized: Some((output.into(), scale.into(), false)), ..self }
    }

    /// As [`quantize`](Self::quantize), with a scale for each row, which the call works out and stores in `scales`.
    #[must_use]
    pub fn quantize_per_row(
        self,
        output: impl Into<Buffers<'a>>,
        scales: impl Into<Buffers<'a>>,
    ) -> Self {
        Self { quantized: Some((output.into(), scales.into(), true)), ..self }
    }

    /// `call` must have been checked.
    pub(crate) fn validate(&self, call: &Buffers<'_>) -> Result<NormArgs, InternalError> {
        let (data_type, len, hidden) = (call.data_type, call.output.len, self.weight.input.len);
        let epsilon = self.epsilon;
        let is_float = matches!(data_type, DataType::Bf16 | DataType::F16 | DataType::F32);
        require!(is_float, "RMSNorm takes bf16, f16 or f32, not {data_type}");
        require!(epsilon >= 0.0 && epsilon.is_finite(), "epsilon cannot be {epsilon}");
        require!(
            (1..1 << 28).contains(&hidden),
            "a row cannot have {hidden} elements, as the weight has"
        );
        require!(len.is_multiple_of(hidden), "{len} elements are not whole rows of {hidden}");

        let input_size = data_type.size() << u32::from(call.wide_input);
        let mut used = vec![
            ("input", call.input.bytes(input_size)),
            ("output", call.output.bytes(data_type.size())),
        ];
        let mut check = |name,
                         array: &Buffers<'_>,
                         span: BufferSpan,
                         due: DataType,
                         due_len: usize| {
            let (given, given_len) = (array.data_type, span.len);
            require!(given == due && !array.wide_input, "the {name} is {given}, not {due}");
            require!(given_len == due_len, "the {name} has {given_len} elements, not {due_len}");
            require!(
                array.stream == call.stream,
                "the {name} is not on the same stream as the input"
            );
            require_in_memory(name, span, due.size())?;
            let ours = span.bytes(due.size());
            let overlaps =
                |theirs: &Range<usize>| ours.start.max(theirs.start) < ours.end.min(theirs.end);
            if let Some((other, _)) = used.iter().find(|other| overlaps(&other.1)) {
                return Err(InternalError::invalid(format!("the {name} overlaps the {other}")));
            }
            used.push((name, ours));
            Ok(span.start)
        };
        let mut norm = NormArgs {
            hidden,
            epsilon,
            residual: check("residual", &self.residual, self.residual.output, data_type, len)?,
            weight: check("weight", &self.weight, self.weight.input, data_type, hidden)?,
            quantized: std::ptr::null_mut(),
            scales: std::ptr::null_mut(),
            per_row: false,
        };
        if let Some((ref output, ref scales, per_row)) = self.quantized {
            let (span, count) =
                if per_row { (scales.output, len / hidden) } else { (scales.input, 1) };
            norm.quantized =
                check("quantised output", output, output.output, DataType::F8E4M3, len)?;
            (norm.scales, norm.per_row) =
                (check("scale", scales, span, DataType::F32, count)?, per_row);
        }
        Ok(norm)
    }
}
