//! Floats as 32-bit integers that can be added in any order. The values of one packet are a *block*, and share
//! an exponent on which the workers agree beforehand, by taking the largest.

/// The exponent of the largest floats is one too large for its byte, so the second byte says so.
const TOP: i8 = 1;
const NOT_FINITE: i8 = 2;

fn floats(block: &[u8]) -> impl Iterator<Item = f32> {
    block.as_chunks().0.iter().map(|bytes| f32::from_ne_bytes(*bytes))
}

/// The least `m` from −126 up with every magnitude below `2^m`, as two bytes that can each be combined by maximum.
pub(crate) fn exponents(block: &[u8]) -> [i8; 2] {
    match floats(block).map(|value| value.abs().to_bits() >> 23).max().unwrap_or(0) {
        255 => [i8::MAX, NOT_FINITE],
        254 => [i8::MAX, TOP],
        field => [(field as i32 - 126) as i8, 0],
    }
}

/// What to multiply by so that no sum of the workers' values can overflow.
pub(crate) fn scale([exponent, flag]: [i8; 2], workers: usize) -> f64 {
    match flag {
        0 | TOP => {
            f64::from(i32::MAX / workers as i32) / 2f64.powi(i32::from(exponent) + i32::from(flag))
        }
        _ => f64::NAN,
    }
}

/// The rest of `values` stays as it is.
pub(crate) fn encode(block: &[u8], scale: f64, values: &mut [u8]) {
    for (value, bytes) in floats(block).zip(values.as_chunks_mut().0) {
        *bytes = ((f64::from(value) * scale).round() as i32).to_be_bytes();
    }
}

/// A block that had a NaN or an infinity anywhere comes back as all NaN.
pub(crate) fn decode(values: &[u8], scale: f64, block: &mut [u8]) {
    for (value, bytes) in values.as_chunks().0.iter().zip(block.as_chunks_mut().0) {
        *bytes = ((f64::from(i32::from_be_bytes(*value)) / scale) as f32).to_ne_bytes();
    }
}

/// Turns 32-bit integers to big-endian, or back.
pub(crate) fn swap(from: &[u8], to: &mut [u8]) {
    for (value, bytes) in from.as_chunks().0.iter().zip(to.as_chunks_mut().0) {
        *bytes = u32::from_ne_bytes(*value).to_be_bytes();
    }
}
