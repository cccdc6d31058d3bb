//! The arrays of a fused all-reduce's norm.

use allring::RmsNorm;
use pyo3::prelude::*;

use crate::array::Array;
use crate::errors::invalid;

/// The residual, the weight, epsilon, and the quantised output with its scales and whether each row has one.
type NormDescription<'py> = (
    Bound<'py, PyAny>,
    Bound<'py, PyAny>,
    f32,
    Option<(Bound<'py, PyAny>, Bound<'py, PyAny>, bool)>,
);

pub(crate) struct HeldNorm {
    residual: Array,
    weight: Array,
    epsilon: f32,
    quantized: Option<(Array, Array, bool)>,
}

impl HeldNorm {
    pub(crate) fn new(
        description: &Bound<'_, PyAny>,
        stream: usize,
        device: Option<usize>,
    ) -> PyResult<Self> {
        let (residual, weight, epsilon, quantized): NormDescription<'_> = description.extract()?;
        let hold = |name, object, is_written: bool| {
            let array = Array::of(name, &object, stream)?;
            array.check_device(device)?;
            if is_written && array.read_only {
                Err(invalid(format!("the {name} is read-only")))
            } else {
                Ok(array)
            }
        };
        let quantized = quantized.map(|(output, scales, per_row)| {
            PyResult::Ok((
                hold("quantised output", output, true)?,
                hold("scale", scales, per_row)?,
                per_row,
            ))
        });
        Ok(Self {
            residual: hold("residual", residual, true)?,
            weight: hold("weight", weight, false)?,
            epsilon,
            quantized: quantized.transpose()?,
        })
    }

    pub(crate) fn arrays(&self) -> impl Iterator<Item = &Array> {
        let quantized = self.quantized.iter().flat_map(|(output, scales, _)| [output, scales]);
        [&self.residual, &self.weight].into_iter().chain(quantized)
    }

    /// # Safety
    /// As for [`Array::buffers`].
    pub(crate) unsafe fn describe(&self, stream: usize) -> RmsNorm<'_> {
        // SAFETY: the caller's requirements are the same.
        unsafe {
            let norm = RmsNorm::new(
                self.residual.buffers(stream),
                self.weight.buffers(stream),
                self.epsilon,
            );
            match &self.quantized {
                None => norm,
                Some((output, scale, false)) => {
                    norm.quantize(output.buffers(stream), scale.buffers(stream))
                }
                Some((output, scales, true)) => {
                    norm.quantize_per_row(output.buffers(stream), scales.buffers(stream))
                }
            }
        }
    }
}
