//! What narrowing, the fused all-reduce and one-sided calls must do, on host and CUDA memory alike.

use allring::{Buffers, Call, Communicator, DataType, ErrorKind, Op, Window};
use allring_testkit::{
    CheckedNorm, Data, NormCase, Operator, Reduction, Rng, TestDevice, TestMemory, narrow,
};

use crate::support::*;

fn span<'a>(
    device: &TestDevice,
    memory: &'a mut TestMemory<'_>,
    of: DataType,
    len: usize,
) -> Buffers<'a> {
    assert!(len * of.size() <= memory.bytes());
    let all = (memory.start(), len);
    // SAFETY: the memory is that long, and each test waits for its calls before dropping it.
    unsafe { device.buffers(of, all, all) }
}

fn filled<'d>(device: &'d TestDevice, bytes: &[u8]) -> TestMemory<'d> {
    let mut memory = device.allocate(bytes.len()).unwrap();
    memory.write(bytes).unwrap();
    memory
}

pub(crate) fn narrowing_rounds_once(comm: &Communicator, device: &TestDevice, counts: &[usize]) {
    let (rank, ranks, mut rng) = (comm.rank(), comm.size(), Rng::new(comm.size() as u64));
    for (&count, scatters) in counts.iter().flat_map(|count| [(count, false), (count, true)]) {
        let (to, seed) = (rng.pick(&[DataType::Bf16, DataType::F16]), rng.bits());
        let (op, operator) = rng.pick(&[
            (Op::Sum, Operator::Sum),
            (Op::Sum, Operator::Sum),
            (Op::Avg, Operator::Avg),
            (Op::Max, Operator::Max),
        ]);
        let data = rng.pick(&[Data::Ordinary, Data::Awkward]);
        let reduction = Reduction { data_type: DataType::F32, operator, ranks, data };
        let part = count / ranks;
        let (len, own) = if scatters {
            (part * ranks, part * rank..part * (rank + 1))
        } else {
            (count, 0..count)
        };
        let sent = reduction.input(seed, rank, len + 1);
        let (mut input, mut output) =
            (filled(device, &sent), filled(device, &vec![7; 2 * own.len() + 64]));
        let from = span(device, &mut input, DataType::F32, len);
        let buffers = Buffers::narrowing(from, span(device, &mut output, to, own.len())).unwrap();
        comm.run(if scatters {
            Call::reduce_scatter(buffers, op)
        } else {
            Call::all_reduce(buffers, op)
        })
        .unwrap();
        device.finish(comm).unwrap();
        let due = [narrow(&reduction.expected(seed, own), to), vec![7; 64]].concat();
        assert!(
            output.read().unwrap() == due,
            "{reduction:?} of {count} to {to}, scatters: {scatters}"
        );
        assert!(input.read().unwrap() == sent);
    }
}

/// For each row length, batches from one row up to `largest` elements. The oracle knows only single rows.
pub(crate) fn a_row_has_the_same_bits_in_any_batch(
    comm: &Communicator,
    device: &TestDevice,
    hiddens: &[usize],
    largest: usize,
) {
    let (mut rng, mut own) =
        (Rng::new(largest as u64 + comm.size() as u64), Rng::new(comm.rank() as u64));
    for &hidden in hiddens {
        let (case, most) =
            (NormCase::random(hidden, 0, &mut rng), (largest / hidden).clamp(1, largest / 10_000));
        for rows in [rng.below(2), 2 + rng.below(most.div_ceil(8)), most] {
            let shift = if rng.below(4) == 0 { 4 * own.below(4) } else { 0 };
            CheckedNorm::new(NormCase { rows, ..case }, comm, device, shift)
                .unwrap()
                .run(comm)
                .unwrap();
        }
    }
}

/// A rank's part of a window, and an input for puts.
pub(crate) struct PutRig<'d> {
    pub window: Window,
    pub memory: TestMemory<'d>,
    pub input: TestMemory<'d>,
    device: &'d TestDevice,
}

impl<'d> PutRig<'d> {
    /// The part is all zeros.
    pub(crate) fn new(comm: &Communicator, device: &'d TestDevice, bytes: usize) -> Self {
        let (mut memory, input) =
            (filled(device, &vec![0; bytes]), filled(device, &vec![1; bytes]));
        memory.read().unwrap();
        // SAFETY: the window is dropped before the memory, which the tests read only after waiting.
        let window = unsafe { device.register(comm, &mut memory) }.unwrap();
        Self { window, memory, input, device }
    }

    pub(crate) fn put(&mut self, to: usize, offset: usize, bytes: usize) -> Call<'_> {
        Call::put_signal(
            span(self.device, &mut self.input, DataType::U8, bytes),
            to,
            &self.window,
            offset,
        )
    }
}

/// Makes a signal or a wait a call on `device`.
pub(crate) fn on<'a>(device: &TestDevice, call: Call<'a>) -> Call<'a> {
    match device.stream() {
        // SAFETY: each test waits for its calls before dropping the stream.
        Some(stream) => unsafe { call.on_stream(stream.handle()) },
        None => call,
    }
}

/// Every rank puts into every rank, itself included, before any waits.
pub(crate) fn puts_arrive_before_their_signals(
    comm: &Communicator,
    device: &TestDevice,
    lengths: &[usize],
) {
    let (rank, size, slot) = (comm.rank(), comm.size(), lengths.iter().max().unwrap() + 64);
    // Parts may differ in size.
    let (mut rig, mut due) =
        (PutRig::new(comm, device, size * slot + rank), vec![0; size * slot + rank]);
    let bytes = Reduction {
        data_type: DataType::U8,
        operator: Operator::Sum,
        ranks: size,
        data: Data::Ordinary,
    };
    for (round, &len) in (0..).zip(lengths) {
        let offset = |from: usize| {
            from * slot + if round % 2 == 0 { Rng::at(round, from as u64) as usize % 64 } else { 0 }
        };
        let mut sent = bytes.input(round, rank, len);
        sent.resize(due.len(), 0);
        rig.input.write(&sent).unwrap();
        for to in 0..size {
            comm.run(rig.put(to, offset(rank), len)).unwrap();
            comm.run(on(device, Call::signal(to))).unwrap();
        }
        for from in 0..size {
            for count in if round % 2 == 0 { &[2][..] } else { &[1, 0, 1] } {
                comm.run(on(device, Call::wait_signal(from, *count))).unwrap();
            }
            due[offset(from)..][..len].copy_from_slice(&bytes.input(round, from, len));
        }
        device.finish(comm).unwrap();
        assert!(rig.memory.read().unwrap() == due, "{len} bytes");
        comm.barrier().unwrap();
    }
    let error = failure(comm.run(rig.put(0, size * slot - 7, 8)));
    assert_eq!(error.kind(), ErrorKind::InvalidArgument);
    assert_says(error, &["outside the window", &format!("rank 0 has {} bytes", size * slot)]);
    assert_says(failure(comm.run(rig.put(0, usize::MAX, 8))), &["outside the window"]);
    comm.barrier().unwrap();
}

/// Rank 1 calls nothing until rank 0's put has ended.
pub(crate) fn a_put_needs_no_call_from_its_target(
    comm: &Communicator,
    device: &TestDevice,
    bytes: usize,
) {
    let mut rig = PutRig::new(comm, device, bytes);
    if comm.rank() == 0 {
        comm.run(rig.put(1, 0, bytes)).unwrap();
        device.finish(comm).unwrap();
        set_flag("put");
    } else {
        await_flag("put");
        comm.run(on(device, Call::wait_signal(0, 1))).unwrap();
        device.finish(comm).unwrap();
        assert!(rig.memory.read().unwrap() == vec![1; bytes]);
    }
    comm.barrier().unwrap();
}

/// Rank 0 waits for rank 1, which sets the flag `idle` and never signals. ENDING says what becomes of it.
pub(crate) fn a_wait_names_a_peer_that_never_signals(comm: Communicator, device: &TestDevice) {
    let (_rig, ending) = (PutRig::new(&comm, device, 64), setting::<String>("ENDING"));
    if comm.rank() == 1 {
        await_flag("registered");
        set_flag("idle");
        if ending == "leave" {
            drop(comm);
        }
        return await_flag("failed");
    }
    set_flag("registered");
    let error =
        failure(comm.run(on(device, Call::wait_signal(1, 1))).and_then(|_| device.finish(&comm)));
    set_flag("failed");
    assert_blames(
        &error,
        if ending == "deadline" { ErrorKind::Timeout } else { ErrorKind::PeerLost },
        &[1],
    );
}

pub(crate) fn a_put_into_a_deregistered_window_writes_nothing(
    comm: &Communicator,
    device: &TestDevice,
) {
    let mut rig = PutRig::new(comm, device, 5000);
    let (made, memory) = if comm.rank() == 0 {
        await_flag("deregistered");
        (comm.run(rig.put(1, 0, 5000)), &rig.memory)
    } else {
        drop(rig.window);
        set_flag("deregistered");
        (comm.run(on(device, Call::wait_signal(0, 1))), &rig.memory)
    };
    let error = failure(made.and_then(|_| device.finish(comm)).and_then(|()| comm.barrier()));
    assert_blames(&error, ErrorKind::Mismatch, &[0, 1]);
    assert_says(error, &["rank 0 put data into a window that rank 1 has deregistered"]);
    // Threads share a GPU, where the other one's stream may still be held.
    file_barrier_of(comm, "failed");
    assert!(memory.read().unwrap() == [0; 5000]);
}
