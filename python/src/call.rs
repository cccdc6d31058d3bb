//! Checks a call that Python has described, and holds its arrays.

use std::ffi::c_void;

use allring::{Buffers, Call, CancelToken, DataType, Op, Scalar, bf16, f16};
use allring_base::{CallerId, Collective, Keyword, Operator};
use pyo3::prelude::*;
use pyo3::types::PyString;

use crate::array::{Array, ElementKind};
use crate::errors::{invalid, natural, unsupported};
use crate::norm::HeldNorm;
use crate::window::Window;

/// The `CallDescription` of allring/_native.pyi.
pub(crate) type CallDescription<'py> = (
    Bound<'py, PyString>,
    Option<Bound<'py, PyAny>>,
    Option<Bound<'py, PyAny>>,
    Option<Bound<'py, PyAny>>,
    Option<i64>,
    i64,
    Option<(Vec<i64>, Vec<i64>)>,
    usize,
);

/// What a few calls have in place of an operator.
enum HeldExtra {
    Norm(HeldNorm),
    /// With the offset.
    Put(allring::Window, usize),
    /// A signal or a wait, with the number to wait for.
    Signals {
        count: usize,
        on_stream: bool,
    },
}

impl HeldExtra {
    fn new(
        collective: Collective,
        given: &Bound<'_, PyAny>,
        stream: usize,
        device: Option<usize>,
    ) -> PyResult<Self> {
        Ok(match collective {
            Collective::AllReduceRmsNorm => Self::Norm(HeldNorm::new(given, stream, device)?),
            Collective::PutSignal => {
                let (window, offset): (Bound<'_, Window>, i64) = given.extract()?;
                Self::Put(window.get().alias()?, natural("offset", offset)?)
            }
            _ => {
                let (count, on_stream) = given.extract()?;
                Self::Signals { count: natural("count", count)?, on_stream }
            }
        })
    }
}

pub(crate) struct HeldCall {
    collective: Collective,
    input: Option<Array>,
    /// The input again where the call is in place.
    output: Option<Array>,
    op: Op,
    extra: Option<Box<HeldExtra>>,
    root: Option<usize>,
    tag: u32,
    counts: [Vec<usize>; 2],
    stream: usize,
    caller: CallerId,
    pub token: CancelToken,
}

fn scalar(factor: &Bound<'_, PyAny>, data_type: DataType) -> PyResult<Scalar> {
    let value = factor.extract::<f64>()?;
    let whole = || {
        let whole = factor
            .extract::<i128>()
            .map_err(|_| invalid(format!("{data_type} cannot be scaled by {factor}")))?;
        // Integers wrap, so the low bytes are all that count.
        let mut bytes = whole.to_le_bytes()[..data_type.size()].to_vec();
        if cfg!(target_endian = "big") {
            bytes.reverse();
        }
        Ok(Scalar::from_bytes(data_type, &bytes).expect("the length is the type's"))
    };
    match data_type {
        DataType::F16 => Ok(Scalar::new(f16::from_f64(value))),
        DataType::Bf16 => Ok(Scalar::new(bf16::from_f64(value))),
        DataType::F32 => Ok(Scalar::new(value as f32)),
        DataType::F64 => Ok(Scalar::new(value)),
        _ if data_type.is_float() => Err(unsupported("8-bit floats cannot be scaled from Python")),
        _ => whole(),
    }
}

/// `op` is a name, or an object with the factor of a PreMulSum.
fn operator(op: &Bound<'_, PyAny>, array: &Array) -> PyResult<Op> {
    const NAMED: [Op; 8] = [Op::Sum, Op::Prod, Op::Min, Op::Max, Op::Avg, Op::And, Op::Or, Op::Xor];
    const NAMES: [Operator; 8] = {
        use Operator as O;
        [O::Sum, O::Prod, O::Min, O::Max, O::Avg, O::And, O::Or, O::Xor]
    };
    let unknown =
        || invalid(format!("{op:?} is not sum, prod, min, max, avg, and, or, xor or a PreMulSum"));
    let chosen = match op.cast::<PyString>() {
        Ok(name) => {
            let named = Operator::from_name(name.to_str()?).ok();
            NAMED[NAMES.iter().position(|&known| Some(known) == named).ok_or_else(unknown)?]
        }
        Err(_) => {
            Op::PreMulSum(scalar(&op.getattr("factor").map_err(|_| unknown())?, array.data_type)?)
        }
    };
    match (array.element_kind, chosen) {
        (ElementKind::Number, _) | (ElementKind::Complex, Op::Sum | Op::Avg | Op::PreMulSum(_)) => {
            Ok(chosen)
        }
        (ElementKind::Bool, Op::Min | Op::Max | Op::And | Op::Or | Op::Xor) => Ok(chosen),
        (ElementKind::Complex, _) => {
            Err(unsupported(format!("{op} is not defined for complex numbers")))
        }
        (ElementKind::Bool, _) => Err(unsupported(format!("{op} is not defined for booleans"))),
    }
}

impl HeldCall {
    /// `device` is the communicator's.
    pub(crate) fn new(description: CallDescription<'_>, device: Option<usize>) -> PyResult<Self> {
        let (name, input, output, mut op, root, tag, counts, stream) = description;
        let collective =
            Collective::from_name(name.to_str()?).map_err(|error| invalid(error.to_string()))?;
        let input = input.map(|object| Array::of("input", &object, stream)).transpose()?;
        let output = output.map(|object| Array::of("output", &object, stream)).transpose()?;
        if output.as_ref().is_some_and(|output| output.read_only) {
            return Err(invalid("the output is read-only"));
        }
        if let (Some(input), Some(output)) = (&input, &output) {
            let narrows = collective.reduces()
                && input.data_type == DataType::F32
                && matches!(output.data_type, DataType::F16 | DataType::Bf16);
            if input.data_type != output.data_type && !narrows
                || input.element_kind != output.element_kind
            {
                return Err(invalid(format!(
                    "the input and the output differ in type ({} and {})",
                    input.data_type, output.data_type
                )));
            }
            if input.device != output.device {
                return Err(invalid("the input and the output are on different devices"));
            }
        }
        let array = input.as_ref().or(output.as_ref());
        if array.is_none()
            && !matches!(
                collective,
                Collective::Barrier | Collective::Signal | Collective::WaitSignal
            )
        {
            return Err(invalid(format!("{collective} needs an array, not None")));
        }
        array.map_or(Ok(()), |array| array.check_device(device))?;
        let has_extra = collective.is_one_sided() || collective == Collective::AllReduceRmsNorm;
        let extra = op
            .take_if(|_| has_extra)
            .map(|given| HeldExtra::new(collective, &given, stream, device).map(Box::new));
        let numbers =
            1 + usize::from(array.is_some_and(|array| array.element_kind == ElementKind::Complex));
        let lengths = |counts: Vec<i64>| -> PyResult<Vec<usize>> {
            counts
                .into_iter()
                .map(|count| Ok(natural::<usize>("count", count)? * numbers))
                .collect()
        };
        let (sent, received) = counts.unwrap_or_default();
        Ok(Self {
            collective,
            op: op.zip(array).map_or(Ok(Op::Sum), |(op, array)| operator(&op, array))?,
            extra: extra.transpose()?,
            root: root.map(|root| natural("rank", root)).transpose()?,
            tag: natural("tag", tag)?,
            counts: [lengths(sent)?, lengths(received)?],
            input,
            output,
            stream,
            // SAFETY: the description proves that this thread holds the GIL.
            caller: unsafe { allring_pystack::caller() },
            token: CancelToken::new(),
        })
    }

    fn array(&self) -> Option<&Array> {
        self.input.as_ref().or(self.output.as_ref())
    }

    pub(crate) fn is_on_device(&self) -> bool {
        self.array().is_some_and(|array| array.device.is_some())
            || matches!(self.extra.as_deref(), Some(HeldExtra::Signals { on_stream: true, .. }))
    }

    /// The GPU and the stream, if the arrays must be kept until that has passed the call.
    pub(crate) fn stream_to_outlive(&self) -> Option<(usize, *mut c_void)> {
        let norm =
            if let Some(HeldExtra::Norm(norm)) = self.extra.as_deref() { Some(norm) } else { None };
        let mut arrays =
            self.array().into_iter().chain(norm.into_iter().flat_map(HeldNorm::arrays));
        let device = arrays.find(|array| !array.stream_ordered)?.device?;
        Some((device, self.stream as _))
    }

    /// Only a call on host memory has the token, since one with a token cannot be captured in a graph.
    pub(crate) fn call(&self) -> Call<'_> {
        let (peer, counts) =
            (self.root.unwrap_or_default(), self.counts.each_ref().map(Vec::as_slice));
        // SAFETY: the arrays are held until the call ends, on its stream too. As with any of Python's buffers, it
        // is the user who must keep other threads off them, and who vouches for the stream.
        let call = unsafe {
            match (self.buffers(), self.extra.as_deref()) {
                (Some(buffers), Some(HeldExtra::Norm(norm))) => {
                    Call::all_reduce_rms_norm(buffers, norm.describe(self.stream))
                }
                (Some(buffers), Some(HeldExtra::Put(window, offset))) => {
                    Call::put_signal(buffers, peer, window, *offset)
                }
                (Some(buffers), _) => {
                    Call::from_parts(self.collective, buffers, self.op, self.root, self.tag, counts)
                }
                (None, Some(&HeldExtra::Signals { count, on_stream })) => {
                    let call = if self.collective == Collective::Signal {
                        Call::signal(peer)
                    } else {
                        Call::wait_signal(peer, count)
                    };
                    if on_stream { call.on_stream(self.stream as _) } else { call }
                }
                (None, _) => Call::barrier(),
            }
        };
        let call = call.called_from(self.caller);
        if self.is_on_device() { call } else { call.cancel_token(&self.token) }
    }

    /// # Safety
    /// As for [`Array::buffers`].
    unsafe fn buffers(&self) -> Option<Buffers<'_>> {
        let data_type = self.array()?.data_type;
        let span =
            |array: &Option<Array>| array.as_ref().map_or((0, 0), |array| (array.start, array.len));
        let ((input, input_len), (output, output_len)) = (span(&self.input), span(&self.output));
        // SAFETY: the caller's requirements are the same.
        Some(unsafe {
            match (&self.input, &self.output) {
                (Some(from), Some(to)) if from.data_type != to.data_type => {
                    Buffers::narrowing(from.buffers(self.stream), to.buffers(self.stream))
                        .expect("`new` has checked them")
                }
                _ if self.is_on_device() => Buffers::cuda(
                    data_type,
                    input as _,
                    input_len,
                    output as _,
                    output_len,
                    self.stream as _,
                ),
                _ => Buffers::host(data_type, input as _, input_len, output as _, output_len),
            }
        })
    }
}
