//! Every instruction set of this processor, bit for bit against the scalar oracle.

use allring_base::{DataType, Keyword, NormArgs, Operator};
use allring_oracle::{Data, NormedRow, Reduction, Rng};
use allring_plan::order;
use allring_reduce::{
    Encoding, InstructionSet, Operand, Reducer, Target, copy_reclaiming, copy_streaming, rms_norm,
};

fn reduce(
    reducer: Reducer,
    inputs: &[Vec<u8>],
    encoding: Encoding,
    shift: usize,
    [streaming, copies]: [bool; 2],
) -> Vec<u8> {
    let leaves: Vec<_> = (0..inputs.len()).map(|rank| rank..rank + 1).collect();
    let shifted: Vec<_> =
        inputs.iter().map(|input| [&vec![0; shift][..], input].concat()).collect();
    let operand = |(input, merges): (&Vec<u8>, u8)| Operand {
        data: input[shift..].as_ptr(),
        encoding,
        merges,
    };
    let operands: Vec<_> = shifted.iter().zip(order::merges(&leaves)).map(operand).collect();
    let mut output = vec![0xa5; shift + inputs[0].len() + 64];
    let mut second = output.clone();
    let copy = if copies { second[shift..].as_mut_ptr() } else { std::ptr::null_mut() };
    let data = output[shift..].as_mut_ptr();
    let target = Target { data, copy, wide: false, finished: true, streaming };
    // SAFETY: the operands and the target are distinct vectors of this length.
    unsafe { reducer.reduce(&operands, target, inputs[0].len() / reducer.size(false)) };
    assert!(!copies || second == output, "the copy differs");
    assert!(output.drain(shift + inputs[0].len()..).all(|byte| byte == 0xa5), "wrote past the end");
    output.split_off(shift)
}

fn assert_matches(data_type: DataType, operator: Operator, inputs: &[Vec<u8>], rng: &mut Rng) {
    let reduction = Reduction { data_type, operator, ranks: inputs.len(), data: Data::Awkward };
    let scalar = reduction.scalar(rng.bits(), 0);
    let expected = reduction.apply(inputs, &vec![scalar; inputs.len()]);
    let encoding =
        if operator == Operator::PreMulSum { Encoding::Unscaled } else { Encoding::Element };
    for set in InstructionSet::available() {
        let reducer = Reducer::new(set, data_type, operator, inputs.len(), scalar).unwrap();
        let actual =
            reduce(reducer, inputs, encoding, rng.below(17), [2, 2].map(|two| rng.below(two) == 0));
        assert!(actual == expected, "{} {reduction:?}", set.name());
    }
}

#[test]
fn every_type_and_operator_matches_at_any_length_and_alignment() {
    let mut rng = Rng::new(1);
    for &data_type in DataType::ALL {
        for &operator in Operator::ALL {
            let made = Reducer::new(InstructionSet::best(), data_type, operator, 2, [0; 8]);
            assert_eq!(made.is_some(), operator.accepts(data_type));
            for ranks in [2, 3, 4, 5, 7, 8, 13, 200].into_iter().filter(|_| made.is_some()) {
                for data in [Data::Ordinary, Data::Awkward] {
                    let reduction = Reduction { data_type, operator, ranks, data };
                    let (seed, count) = (rng.bits(), rng.below(3000));
                    let inputs: Vec<_> =
                        (0..ranks).map(|r| reduction.input(seed, r, count)).collect();
                    assert_matches(data_type, operator, &inputs, &mut rng);
                }
            }
        }
    }
}

#[test]
fn every_bit_pattern_of_the_small_floats_matches() {
    let mut rng = Rng::new(2);
    let every_u16: Vec<u8> = (0..=u16::MAX).flat_map(u16::to_ne_bytes).collect();
    let every_pair: Vec<Vec<u8>> =
        (0..2).map(|byte| (0..=u16::MAX).map(|pair| pair.to_ne_bytes()[byte]).collect()).collect();
    for &operator in &Operator::ALL[..6] {
        for data_type in [DataType::F8E4M3, DataType::F8E5M2] {
            assert_matches(data_type, operator, &every_pair, &mut rng);
        }
        for data_type in [DataType::F16, DataType::Bf16] {
            for turn in [0, 1, 2, 77, 1024, 0x4000, 0x8000] {
                let mut turned = every_u16.clone();
                turned.rotate_left(2 * turn);
                assert_matches(data_type, operator, &[every_u16.clone(), turned], &mut rng);
            }
        }
    }
}

/// Sets the thread's floating-point mode, and returns the old one.
fn swap_mode(new: u32) -> u32 {
    let mut old = 0;
    #[cfg(target_arch = "x86_64")]
    // SAFETY: the caller does no float arithmetic of its own while the mode is changed.
    unsafe {
        std::arch::asm!("stmxcsr [{}]", "ldmxcsr [{}]", in(reg) &raw mut old, in(reg) &raw const new)
    };
    #[cfg(target_arch = "aarch64")]
    // SAFETY: as above.
    unsafe {
        std::arch::asm!("mrs {0:x}, fpcr", "msr fpcr, {1}", inout(reg) old, in(reg) u64::from(new))
    };
    old
}

#[test]
fn subnormals_survive_a_thread_that_flushes_them() {
    let reducer =
        Reducer::new(InstructionSet::best(), DataType::F32, Operator::Sum, 2, [0; 8]).unwrap();
    let tiny = 3u32.to_ne_bytes().to_vec();
    let flushing = if cfg!(target_arch = "x86_64") { 0x9fc0 } else { 1 << 24 };
    let normal = swap_mode(flushing);
    let sum = reduce(reducer, &[tiny.clone(), tiny], Encoding::Element, 0, [false; 2]);
    assert_eq!(swap_mode(normal) & !0x3f, flushing, "the caller's mode is put back");
    assert_eq!(sum, 6u32.to_ne_bytes());
}

#[test]
fn copies_are_exact_at_any_length_and_alignment() {
    let from: Vec<u8> = (1..=251).cycle().take(1000).collect();
    for (start, len) in (0..20).flat_map(|start| (0..980).map(move |len| (start, len))) {
        for copy in [copy_streaming, copy_reclaiming] {
            let mut to = vec![0; 1000];
            // SAFETY: both vectors are longer than `start + len`.
            unsafe { copy(from.as_ptr(), to[start..].as_mut_ptr(), len) };
            assert_eq!(to, [&vec![0; start], &from[..len], &vec![0; 1000 - start - len]].concat());
        }
    }
}

#[test]
fn rms_norm_matches_at_any_row_length() {
    let mut rng = Rng::new(9);
    for round in 0..600 {
        let data_type = rng.pick(&[DataType::Bf16, DataType::F16, DataType::F32]);
        let data = if round % 3 == 0 { Data::Awkward } else { Data::Ordinary };
        let longest = rng.pick(&[3, 40, 3000]);
        let (hidden, per_row, seed) = (1 + rng.below(longest), round % 2 == 0, rng.bits());
        let drawn = Reduction { data_type, operator: Operator::Sum, ranks: 3, data };
        let [sum, residual, weight] = [0, 1, 2].map(|array| drawn.input(seed, array, hidden));
        let due =
            NormedRow::new(data_type, [&sum, &residual, &weight], 1e-6, (!per_row).then_some(0.01));
        for set in InstructionSet::available() {
            let (mut output, mut updated) = (sum.clone(), residual.clone());
            let (mut quantized, mut scale) = (vec![0; hidden], 0.01f32.to_ne_bytes());
            let norm = NormArgs {
                hidden,
                epsilon: 1e-6,
                residual: updated.as_mut_ptr(),
                weight: weight.as_ptr(),
                quantized: quantized.as_mut_ptr(),
                scales: scale.as_mut_ptr(),
                per_row,
            };
            // SAFETY: the arrays are distinct, and each holds one row.
            unsafe { rms_norm(set, data_type, output.as_mut_ptr(), hidden, &norm) };
            let matches = [
                output == due.output,
                updated == due.residual,
                quantized == due.quantized,
                scale[..] == due.scale,
            ];
            assert_eq!(matches, [true; 4], "{} {drawn:?} of {hidden}", set.name());
        }
    }
}
