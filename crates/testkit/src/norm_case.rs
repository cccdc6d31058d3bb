//! A fused all-reduce on seeded rows, and the results that the oracle expects.

use std::ops::Range;

use allring::{Buffers, Call, Communicator, DataType, RmsNorm};
use allring_oracle::{NormedRow, narrow};

use crate::{Data, Failure, Operator, Reduction, Rng, TestDevice, TestMemory};

const FILLER: u8 = 0xa5;
const EPSILON: f32 = 1e-5;
const GIVEN_SCALE: f32 = 0.003;
/// A batch is drawn from this many rows, so each is met at many positions.
const DISTINCT_ROWS: usize = 5;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Quantization {
    None,
    GivenScale,
    PerRow,
}

/// One call, described alike on every rank. Cases that differ only in `rows` draw from the same rows.
#[derive(Clone, Copy, Debug)]
pub struct NormCase {
    pub data_type: DataType,
    pub hidden: usize,
    pub rows: usize,
    /// Whether the input is f32, and the output narrower.
    pub narrows: bool,
    pub in_place: bool,
    pub quantization: Quantization,
    pub seed: u64,
}

/// A case's arrays in one allocation, between guards.
pub struct CheckedNorm<'d> {
    case: NormCase,
    device: &'d TestDevice,
    memory: TestMemory<'d>,
    /// The input, output, residual, weight, quantised output and scales.
    arrays: [Range<usize>; 6],
    before: Vec<u8>,
    after: Vec<u8>,
}

impl NormCase {
    pub fn random(hidden: usize, rows: usize, rng: &mut Rng) -> Self {
        let data_type = rng.pick(&[DataType::Bf16, DataType::F16, DataType::F32]);
        let narrows = data_type != DataType::F32 && rng.below(3) == 0;
        let quantization =
            rng.pick(&[Quantization::None, Quantization::GivenScale, Quantization::PerRow]);
        let in_place = !narrows && rng.below(2) == 0;
        Self { data_type, hidden, rows, narrows, in_place, quantization, seed: rng.bits() }
    }

    fn input_type(&self) -> DataType {
        if self.narrows { DataType::F32 } else { self.data_type }
    }

    /// For one row, each array's bytes before the call and after it.
    fn row(&self, row: usize, rank: usize, ranks: usize, weight: &[u8]) -> [[Vec<u8>; 2]; 6] {
        let (seed, hidden) = (Rng::at(self.seed, row as u64), self.hidden);
        let data = if row == 0 { Data::Awkward } else { Data::Ordinary };
        let sum = Reduction { data_type: self.input_type(), operator: Operator::Sum, ranks, data };
        let (input, mut total) = (sum.input(seed, rank, hidden), sum.expected(seed, 0..hidden));
        if self.narrows {
            total = narrow(&total, self.data_type);
        }
        let residual = Reduction { data_type: self.data_type, ..sum }.input(!seed, 0, hidden);
        let scale = (self.quantization == Quantization::GivenScale).then_some(GIVEN_SCALE);
        let due = NormedRow::new(self.data_type, [&total, &residual, weight], EPSILON, scale);
        let written = |is_used: bool, bytes: Vec<u8>| match is_used {
            true => [vec![FILLER; bytes.len()], bytes],
            false => Default::default(),
        };
        [
            [input.clone(), if self.in_place { due.output.clone() } else { input }],
            written(!self.in_place, due.output),
            [residual, due.residual],
            Default::default(),
            written(self.quantization != Quantization::None, due.quantized),
            written(self.quantization == Quantization::PerRow, due.scale),
        ]
    }
}

impl<'d> CheckedNorm<'d> {
    /// The arrays start `shift` bytes past an aligned address.
    pub fn new(
        case: NormCase,
        comm: &Communicator,
        device: &'d TestDevice,
        shift: usize,
    ) -> Result<Self, Failure> {
        Self::with_shifts(case, comm, device, [shift; 6])
    }

    /// The input, output, residual, weight, quantised output and scales each have their own shift.
    pub fn with_shifts(
        case: NormCase,
        comm: &Communicator,
        device: &'d TestDevice,
        shifts: [usize; 6],
    ) -> Result<Self, Failure> {
        let (data_type, operator, data) = (case.data_type, Operator::Sum, Data::Ordinary);
        let weight =
            Reduction { data_type, operator, ranks: 1, data }.input(case.seed, 0, case.hidden);
        let rows: Vec<_> = (0..DISTINCT_ROWS)
            .map(|row| case.row(row, comm.rank(), comm.size(), &weight))
            .collect();
        let pick = |row| Rng::at(case.rows as u64, row as u64) as usize % DISTINCT_ROWS;
        let mut arrays: [Range<usize>; 6] = Default::default();
        let [before, after] = [0, 1].map(|when| {
            let mut image = Vec::new();
            for (array, place) in arrays.iter_mut().enumerate() {
                image.resize((image.len() + 1).next_multiple_of(256) + shifts[array], FILLER);
                place.start = image.len();
                (0..case.rows)
                    .for_each(|row| image.extend_from_slice(&rows[pick(row)][array][when]));
                match (array, case.quantization) {
                    (3, _) => image.extend(&weight),
                    (5, Quantization::GivenScale) => image.extend(GIVEN_SCALE.to_ne_bytes()),
                    _ => {}
                }
                place.end = image.len();
            }
            image.extend([FILLER; 256]);
            image
        });
        if case.in_place {
            arrays[1] = arrays[0].clone();
        }
        let memory = device.allocate(before.len())?;
        let mut checked = Self { case, device, memory, arrays, before, after };
        checked.reset().map(|()| checked)
    }

    /// Puts the arrays back as they were before any call.
    pub fn reset(&mut self) -> Result<(), Failure> {
        self.memory.write(&self.before)
    }

    /// On a GPU, let the call finish before dropping this.
    pub fn call(&mut self) -> Result<Call<'_>, Failure> {
        let (start, data_type) = (self.memory.start(), self.case.data_type);
        let span = |array: usize, of: DataType| {
            (
                start.wrapping_byte_add(self.arrays[array].start),
                self.arrays[array].len() / of.size(),
            )
        };
        // SAFETY: the memory is ours, and the call borrows it.
        let pair = |of, from, to| unsafe { self.device.buffers(of, span(from, of), span(to, of)) };
        let array = |array, of| pair(of, array, array);
        let norm = RmsNorm::new(array(2, data_type), array(3, data_type), EPSILON);
        let (quantized, scales) = (array(4, DataType::F8E4M3), array(5, DataType::F32));
        let norm = match self.case.quantization {
            Quantization::None => norm,
            Quantization::GivenScale => norm.quantize(quantized, scales),
            Quantization::PerRow => norm.quantize_per_row(quantized, scales),
        };
        let buffers = match self.case.narrows {
            true => Buffers::narrowing(array(0, DataType::F32), array(1, data_type))?,
            false => pair(data_type, 0, 1),
        };
        Ok(Call::all_reduce_rms_norm(buffers, norm))
    }

    /// Fails unless all is as it must be after one call, to the bit.
    pub fn verify(&self) -> Result<(), Failure> {
        let actual = self.memory.read()?;
        if actual == self.after {
            return Ok(());
        }
        let at = actual.iter().zip(&self.after).position(|(actual, due)| actual != due);
        Err(format!("byte {at:?} is wrong, with arrays at {:?}, in {:?}", self.arrays, self.case)
            .into())
    }

    /// All the arrays, and the guards between them.
    pub fn contents(&self) -> Result<Vec<u8>, Failure> {
        self.memory.read()
    }

    /// Whether the output and its quantised form are all NaN, as after a failed CUDA call.
    pub fn is_poisoned(&self) -> Result<bool, Failure> {
        let (all, size) = (self.memory.read()?, self.case.data_type.size());
        let is_nan = |element: &[u8]| element[size - 1] & 0x7f == 0x7f && element[size - 2] == 0xff;
        Ok(all[self.arrays[1].clone()].chunks(size).all(is_nan)
            && all[self.arrays[4].clone()].iter().all(|byte| byte & 0x7f == 0x7f))
    }

    pub fn run(&mut self, comm: &Communicator) -> Result<(), Failure> {
        comm.run(self.call()?)?;
        self.device.finish(comm)?;
        self.verify()
    }
}
