//! The memory that a call reads and writes.

use std::ffi::c_void;
use std::marker::PhantomData;

use allring_base::InternalError;

use crate::element::sealed::Sealed;
use crate::error::CallSite;
use crate::{DataType, Element, Result, SharedBuffer};

/// A call's input and output, borrowed for `'a`. Calls take anything that converts into this:
///
/// | Argument | Meaning |
/// |---|---|
/// | `&mut data` | In place, or only an output |
/// | `(&input, &mut output)` | Out of place |
/// | `&input` | Only an input, for a rank that receives nothing |
///
/// A slice, an array, a `Vec` or a [`SharedBuffer`] of any [`Element`] will do.
#[derive(Debug)]
pub struct Buffers<'a> {
    pub(crate) data_type: DataType,
    pub(crate) input: BufferSpan,
    pub(crate) output: BufferSpan,
    /// Set for CUDA memory.
    pub(crate) stream: Option<*mut c_void>,
    /// Whether the input is f32, and only the output has `data_type`.
    pub(crate) wide_input: bool,
    borrow: PhantomData<&'a mut [u8]>,
}

// SAFETY: this stands for `&[T]` and `&mut [T]` of plain numbers, and any thread may use a stream.
unsafe impl Send for Buffers<'_> {}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct BufferSpan {
    pub start: *mut u8,
    /// In elements.
    pub len: usize,
}

impl BufferSpan {
    pub(crate) const NONE: Self = Self { start: std::ptr::null_mut(), len: 0 };

    /// Its addresses, once it is known to fit in memory.
    pub(crate) fn bytes(self, element: usize) -> std::ops::Range<usize> {
        self.start.addr()..self.start.addr() + self.len * element
    }
}

impl Buffers<'_> {
    /// For a reduction from f32 to f16 or bf16, which rounds only its result. It takes the input of `from` and the
    /// output of `to`, which must both be on the host, or on one stream.
    ///
    /// ```
    /// # use allring::{Buffers, Op, bf16};
    /// # let comm = &allring::Communicator::local(1)?[0];
    /// let (partial, mut sum) = ([0.5f32; 64], [bf16::ZERO; 64]);
    /// comm.all_reduce(Buffers::narrowing(&partial, &mut sum)?, Op::Sum)?;
    /// # Ok::<(), allring::Error>(())
    /// ```
    #[track_caller]
    pub fn narrowing(from: impl Into<Self>, to: impl Into<Self>) -> Result<Self> {
        let (from, to, call_site) = (from.into(), to.into(), CallSite::caller("narrowing"));
        let text = match (from.data_type, to.data_type) {
            _ if from.stream != to.stream => {
                "the input and the output are not on one stream".into()
            }
            (DataType::F32, DataType::F16 | DataType::Bf16) => {
                return Ok(Self { input: from.input, wide_input: true, ..to });
            }
            (from, to) => {
                format!("only f32 can be narrowed, to f16 or bf16, and not {from} to {to}")
            }
        };
        Err(call_site.error(None, InternalError::invalid(text)))
    }

    /// Host memory whose type is only known at run time. Lengths count elements, any alignment will do,
    /// and a buffer that the call does not use may be null with length 0.
    ///
    /// The two may overlap only as an in-place call has them: they are the same, or the shorter is
    /// this rank's part of the longer. Other overlaps are refused.
    ///
    /// # Safety
    /// Until the call ends, `input` must be readable and `output` writable for their lengths, nothing
    /// else may write `input`, and nothing else may touch `output`.
    #[inline]
    pub unsafe fn host(
        data_type: DataType,
        input: *const c_void,
        input_len: usize,
        output: *mut c_void,
        output_len: usize,
    ) -> Self {
        let input = BufferSpan { start: input.cast_mut().cast(), len: input_len };
        Self::of(data_type, input, BufferSpan { start: output.cast(), len: output_len })
    }

    /// As [`host`](Self::host), for memory that the communicator's [device](crate::Options::cuda_device)
    /// can use. `stream` is a `cudaStream_t` of that device's primary context, and null is the default
    /// stream.
    ///
    /// A call with these buffers returns once it is enqueued, and may be captured in a graph. It ends when
    /// the stream has passed it; [`synchronize`](crate::Communicator::synchronize) tells how.
    ///
    /// # Safety
    /// As for `host`, and the stream must be valid during the call. A graph that holds the call must not
    /// be launched after the buffers or the communicator have been freed.
    #[inline]
    pub unsafe fn cuda(
        data_type: DataType,
        input: *const c_void,
        input_len: usize,
        output: *mut c_void,
        output_len: usize,
        stream: *mut c_void,
    ) -> Self {
        // SAFETY: with a stream set, the host never touches the memory.
        Self {
            stream: Some(stream),
            ..unsafe { Self::host(data_type, input, input_len, output, output_len) }
        }
    }

    #[inline]
    fn of(data_type: DataType, input: BufferSpan, output: BufferSpan) -> Self {
        Self { data_type, input, output, stream: None, wide_input: false, borrow: PhantomData }
    }
}

/// A slice, array, vector or shared buffer of [`Element`]s.
pub trait Storage: Sealed + AsRef<[Self::Element]> + AsMut<[Self::Element]> {
    /// What it holds.
    type Element: Element;
}

macro_rules! storage {
    ($($type:ty $(, const $len:ident)?;)*) => {$(
        impl<T: Element $(, const $len: usize)?> Sealed for $type {}

        impl<T: Element $(, const $len: usize)?> Storage for $type {
            type Element = T;
        }
    )*};
}

storage!([T]; [T; N], const N; Vec<T>; Box<[T]>; SharedBuffer<T>;);

#[inline]
fn shared<S: Storage + ?Sized>(storage: &S) -> BufferSpan {
    let slice = storage.as_ref();
    BufferSpan { start: slice.as_ptr().cast_mut().cast(), len: slice.len() }
}

#[inline]
fn exclusive<S: Storage + ?Sized>(storage: &mut S) -> BufferSpan {
    let slice = storage.as_mut();
    BufferSpan { start: slice.as_mut_ptr().cast(), len: slice.len() }
}

impl<'a, S: Storage + ?Sized> From<&'a mut S> for Buffers<'a> {
    #[inline]
    fn from(data: &'a mut S) -> Self {
        let span = exclusive(data);
        Self::of(S::Element::TYPE, span, span)
    }
}

impl<'a, S: Storage + ?Sized> From<&'a S> for Buffers<'a> {
    #[inline]
    fn from(input: &'a S) -> Self {
        Self::of(S::Element::TYPE, shared(input), BufferSpan::NONE)
    }
}

impl<'a, I, O> From<(&'a I, &'a mut O)> for Buffers<'a>
where
    I: Storage + ?Sized,
    O: Storage<Element = I::Element> + ?Sized,
{
    #[inline]
    fn from((input, output): (&'a I, &'a mut O)) -> Self {
        Self::of(I::Element::TYPE, shared(input), exclusive(output))
    }
}
