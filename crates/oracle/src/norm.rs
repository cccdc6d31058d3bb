//! Narrowing, and what follows the sum in a fused all-reduce, one element at a time.

use allring_base::DataType;
use bytemuck::pod_read_unaligned;
use half::{bf16, f16};

use crate::small_floats::E4M3;

fn decode(data_type: DataType, bytes: &[u8]) -> Vec<f32> {
    let value = |element| match data_type {
        DataType::Bf16 => bf16::from_bits(pod_read_unaligned(element)).to_f32(),
        DataType::F16 => f16::from_bits(pod_read_unaligned(element)).to_f32(),
        _ => pod_read_unaligned(element),
    };
    bytes.chunks(data_type.size()).map(value).collect()
}

/// A NaN is all ones but the sign.
fn encode(data_type: DataType, values: impl IntoIterator<Item = f32>) -> Vec<u8> {
    let mut bytes = Vec::new();
    for value in values {
        match (data_type, value.is_nan()) {
            (DataType::F32, true) => bytes.extend(i32::MAX.to_ne_bytes()),
            (DataType::F32, false) => bytes.extend(value.to_ne_bytes()),
            (_, true) => bytes.extend(i16::MAX.to_ne_bytes()),
            (DataType::Bf16, false) => bytes.extend(bf16::from_f32(value).to_ne_bytes()),
            (_, false) => bytes.extend(f16::from_f32(value).to_ne_bytes()),
        }
    }
    bytes
}

/// Rounds f32 elements to bf16 or f16.
pub fn narrow(wide: &[u8], to: DataType) -> Vec<u8> {
    encode(to, decode(DataType::F32, wide))
}

fn pairwise_sum(values: &[f32]) -> f32 {
    if let [only] = values {
        return *only;
    }
    let (left, right) = values.split_at(values.len().next_power_of_two() / 2);
    pairwise_sum(left) + pairwise_sum(right)
}

/// The results for one row.
pub struct NormedRow {
    pub residual: Vec<u8>,
    pub output: Vec<u8>,
    pub quantized: Vec<u8>,
    pub scale: Vec<u8>,
}

impl NormedRow {
    /// With no `scale` the row gets its own.
    pub fn new(
        data_type: DataType,
        [sum, residual, weight]: [&[u8]; 3],
        epsilon: f32,
        scale: Option<f32>,
    ) -> Self {
        let [sum, residual, weight] = [sum, residual, weight].map(|row| decode(data_type, row));
        let residual = encode(data_type, sum.iter().zip(&residual).map(|(s, r)| s + r));
        let x = decode(data_type, &residual);
        let squares: Vec<_> = x.iter().map(|x| x * x).collect();
        let factor = 1.0 / (pairwise_sum(&squares) / x.len() as f32 + epsilon).sqrt();
        let output = encode(data_type, x.iter().zip(&weight).map(|(x, w)| x * factor * w));
        let y = decode(data_type, &output);
        let scale = scale.unwrap_or_else(|| match y.iter().any(|y| y.is_nan()) {
            true => f32::NAN,
            false => y.iter().map(|y| y.abs() / 448.0).fold(1.0 / (448.0 * 512.0), f32::max),
        });
        let quantized = y.iter().map(|y| E4M3.encode(y * (1.0 / scale))).collect();
        Self { residual, output, quantized, scale: encode(DataType::F32, [scale]) }
    }
}
