//! Checks a call's arguments, and works out the layout of its buffers.

use std::sync::Arc;

use allring_base::{
    BufferShape, Collective, CollectiveArgs, ExtraArgs, InternalError, Layout, Rank, RootRole,
    Signature,
};

use crate::buffers::BufferSpan;
use crate::call::CallExtra;
use crate::{Buffers, Call, Op};

macro_rules! require {
    ($condition:expr, $($message:tt)+) => {
        if !$condition {
            return Err($crate::validation::invalid(move || format!($($message)+)));
        }
    };
}
pub(crate) use require;

/// The closure keeps what it formats out of the caller's stack frame.
#[cold]
#[inline(never)]
pub(crate) fn invalid(text: impl FnOnce() -> String) -> InternalError {
    InternalError::invalid(text())
}

impl Call<'_> {
    #[inline(always)]
    pub(crate) fn validate(
        &self,
        rank: Rank,
        size: usize,
    ) -> Result<CollectiveArgs, InternalError> {
        let Call { collective, ref buffers, op, root, .. } = *self;
        let (data_type, operator) = (buffers.data_type, op.operator());
        require!(root < size, "rank {root} does not exist: there are {size} ranks");
        require!(operator.accepts(data_type), "{operator} is not defined for {data_type}");
        let scalar = if let Op::PreMulSum(scalar) = op { Some(scalar) } else { None };
        if let Some(scalar) = scalar {
            require!(
                scalar.data_type == data_type,
                "the scalar is {}, not {data_type}",
                scalar.data_type
            );
            require!(
                !scalar.on_device || buffers.stream.is_some(),
                "a device scalar needs CUDA buffers"
            );
        }
        require_in_memory("input", buffers.input, data_type.size())?;
        require_in_memory("output", buffers.output, data_type.size())?;
        if buffers.wide_input {
            check_narrowing(collective, op, [buffers.input, buffers.output])?;
        }

        let mut spans =
            CallBuffers { input: buffers.input, output: buffers.output, element: data_type.size() };
        let (layout, count, detail) = match collective.shape() {
            BufferShape::OneToOne => {
                let count = spans.whole(collective.root_role(), rank == root)?;
                (Layout::split(count, 1), count, root as u32)
            }
            shape @ (BufferShape::InputOnly | BufferShape::OutputOnly) => {
                require!(
                    !self.any_source || buffers.stream.is_none(),
                    "a receive from any rank needs host memory"
                );
                let count = spans.one_way(shape)?;
                (Layout::split(count, 1), count, self.tag)
            }
            _ => spans.in_parts(self, rank, size)?,
        };
        let elements = match layout {
            Layout::Gathering { count } | Layout::Scattering { count } => {
                count.saturating_mul(size)
            }
            _ => spans.input.len.max(spans.output.len),
        };
        let mut signature = Signature::new(collective, data_type, operator, count, detail)
            .with_options(buffers.wide_input, self.max_blocks);
        let extra = match &self.extra {
            Some(extra) => extra.validate(buffers, (root, size), &mut signature)?.map(Arc::new),
            None => {
                let is_plain = !matches!(
                    collective,
                    Collective::AllReduceRmsNorm | Collective::PutSignal | Collective::WaitSignal
                );
                require!(is_plain, "{collective} needs more arguments");
                None
            }
        };
        Ok(CollectiveArgs {
            collective,
            data_type,
            operator,
            scalar: scalar.map_or([0; 8], |scalar| scalar.bytes),
            scalar_on_device: scalar.is_some_and(|scalar| scalar.on_device),
            root,
            any_source: self.any_source,
            input: spans.input.start,
            output: spans.output.start,
            lens: [spans.input.len, spans.output.len],
            stream: buffers.stream,
            layout,
            bytes: elements.saturating_mul(data_type.size()),
            signature,
            extra,
            cancel: self.cancel.clone(),
            caller: self.caller,
        })
    }
}

impl CallExtra<'_> {
    /// Also completes the signature.
    #[inline(never)]
    fn validate(
        &self,
        buffers: &Buffers<'_>,
        (peer, size): (Rank, usize),
        signature: &mut Signature,
    ) -> Result<Option<ExtraArgs>, InternalError> {
        Ok(match *self {
            Self::Norm(ref norm) => {
                let norm = norm.validate(buffers)?;
                signature.detail = norm.hidden as u32;
                Some(ExtraArgs::Norm(norm))
            }
            Self::Put(ref window, offset) => {
                Some(ExtraArgs::Put(window.target(buffers, (peer, size), offset)?))
            }
            Self::Signals(count) => {
                signature.count = count as u64;
                None
            }
        })
    }
}

#[inline(never)]
fn check_narrowing(
    collective: Collective,
    op: Op,
    [input, output]: [BufferSpan; 2],
) -> Result<(), InternalError> {
    require!(collective.reduces(), "only a reduction can narrow, and {collective} is none");
    require!(!matches!(op, Op::PreMulSum(_)), "PreMulSum cannot narrow");
    require_in_memory("input", input, size_of::<f32>())?;
    let (input, output) = (input.bytes(size_of::<f32>()), output.bytes(2));
    let apart = input.start.max(output.start) >= input.end.min(output.end);
    require!(apart, "the input and the output overlap, but a call that narrows cannot be in place");
    Ok(())
}

#[inline(always)]
pub(crate) fn require_in_memory(
    name: &str,
    span: BufferSpan,
    element: usize,
) -> Result<(), InternalError> {
    require!(span.len == 0 || !span.start.is_null(), "the {name} is null");
    let end = span.len.checked_mul(element).and_then(|bytes| span.start.addr().checked_add(bytes));
    require!(end.is_some_and(|end| end <= isize::MAX as usize), "the {name} is larger than memory");
    Ok(())
}

/// The two buffers, as checking narrows them down to what the call uses.
struct CallBuffers {
    input: BufferSpan,
    output: BufferSpan,
    element: usize,
}

impl CallBuffers {
    #[inline(always)]
    fn require_apart(&self) -> Result<(), InternalError> {
        let end = |span: BufferSpan| span.start.addr() + span.len * self.element;
        let (input, output) = (self.input, self.output);
        let apart = input.start.addr().max(output.start.addr()) >= end(input).min(end(output));
        require!(apart, "the input and the output overlap, but not as an in-place call has them");
        Ok(())
    }

    /// Both buffers hold all the data. Returns its length.
    #[inline(always)]
    fn whole(&mut self, role: RootRole, is_root: bool) -> Result<usize, InternalError> {
        match role {
            RootRole::Source if !is_root => {
                require!(
                    self.output.len > 0 || self.input.len == 0,
                    "only the root may go without an output"
                );
                self.input = self.output;
            }
            // An output that is the input is never written.
            RootRole::Source if self.output == BufferSpan::NONE => self.output = self.input,
            RootRole::Destination if !is_root => {
                self.output = BufferSpan::NONE;
                return Ok(self.input.len);
            }
            _ => {}
        }
        let (input, output) = (self.input.len, self.output.len);
        require!(input == output, "the input has {input} elements, but the output has {output}");
        if self.input != self.output {
            self.require_apart()?;
        }
        Ok(input)
    }

    /// Only one buffer is used. Returns its length.
    fn one_way(&mut self, shape: BufferShape) -> Result<usize, InternalError> {
        if shape == BufferShape::InputOnly {
            self.output = BufferSpan::NONE;
        } else {
            require!(self.output.len > 0 || self.input.len == 0, "a receive needs an output");
            self.input = BufferSpan::NONE;
        }
        Ok(self.input.len.max(self.output.len))
    }

    /// A buffer has a part for each rank. Returns the layout, and the signature's count and detail.
    #[inline(always)]
    fn in_parts(
        &mut self,
        call: &Call<'_>,
        rank: Rank,
        size: usize,
    ) -> Result<(Layout, usize, u32), InternalError> {
        let Call { collective, root, counts: [input_counts, output_counts], .. } = *call;
        let even = |name: &str, span: BufferSpan| {
            let len = span.len;
            require!(
                len.is_multiple_of(size),
                "the {name}'s {len} elements do not divide among {size} ranks"
            );
            Ok(len / size)
        };
        let gathers = collective.shape() == BufferShape::OneToN;
        let (is_uneven, role) = (collective.is_uneven(), collective.root_role());
        let (layout, count, detail) = match collective.shape() {
            _ if role == RootRole::Destination && rank != root => {
                self.output = BufferSpan::NONE;
                return Ok((
                    Layout::Gathering { count: self.input.len },
                    self.input.len,
                    root as u32,
                ));
            }
            _ if role == RootRole::Source && rank != root => {
                require!(self.output.len > 0 || self.input.len == 0, "a scatter needs an output");
                self.input = BufferSpan::NONE;
                return Ok((
                    Layout::Scattering { count: self.output.len },
                    self.output.len,
                    root as u32,
                ));
            }
            BufferShape::NToN if !is_uneven => {
                let count = even("input", self.input)?;
                self.whole(role, true)?;
                self.require_apart()?;
                return Ok((Layout::Exchanging { count, size }, count, 0));
            }
            BufferShape::NToN => {
                let inputs = bounds("input", input_counts, self.input, size)?;
                let outputs = bounds("output", output_counts, self.output, size)?;
                let (sent, received) = (input_counts[rank], output_counts[rank]);
                require!(
                    sent == received,
                    "rank {rank} sends itself {sent} elements, but expects {received}"
                );
                self.require_apart()?;
                return Ok((Layout::ExchangingUneven { rank, inputs, outputs }, 0, 0));
            }
            _ if gathers && is_uneven => {
                let bounds = bounds("output", output_counts, self.output, size)?;
                (Layout::GatheringUneven { bounds }, self.output.len, hash(output_counts))
            }
            _ if is_uneven => {
                let bounds = bounds("input", input_counts, self.input, size)?;
                (Layout::ScatteringUneven { bounds }, self.input.len, hash(input_counts))
            }
            _ if gathers => {
                let count = even("output", self.output)?;
                (Layout::Gathering { count }, count, root as u32)
            }
            _ => {
                let count = even("input", self.input)?;
                (Layout::Scattering { count }, count, root as u32)
            }
        };

        let ours = layout.extent(rank);
        let in_place = self.input == self.output;
        let (name, short, long, offset) = match gathers {
            true => ("input", &mut self.input, self.output, ours.output),
            false => ("output", &mut self.output, self.input, ours.input),
        };
        let slot =
            BufferSpan { start: long.start.wrapping_add(offset * self.element), len: ours.len };
        if in_place {
            *short = slot;
        }
        require!(
            short.len == slot.len,
            "the {name} has {} elements, but this rank's part has {}",
            short.len,
            slot.len
        );
        if *short != slot {
            self.require_apart()?;
        }
        Ok((layout, count, detail))
    }
}

/// Where each part starts, and where the last ends.
fn bounds(
    name: &str,
    counts: &[usize],
    span: BufferSpan,
    size: usize,
) -> Result<Arc<[usize]>, InternalError> {
    require!(counts.len() == size, "there are {} counts for {size} ranks", counts.len());
    let ends = counts.iter().scan(0usize, |end, &count| {
        *end = end.saturating_add(count);
        Some(*end)
    });
    let bounds: Arc<[usize]> = [0].into_iter().chain(ends).collect();
    require!(
        bounds[size] == span.len,
        "the counts add up to {}, but the {name} has {} elements",
        bounds[size],
        span.len
    );
    Ok(bounds)
}

/// Stands for the counts in a signature. Never zero, which means even parts.
fn hash(counts: &[usize]) -> u32 {
    let mixed = counts.iter().fold(0u64, |hash, &count| {
        let product = (hash ^ count as u64).wrapping_add(1).wrapping_mul(0x9e37_79b9_7f4a_7c15);
        product ^ product >> 29
    });
    ((mixed >> 32) as u32).max(1)
}
