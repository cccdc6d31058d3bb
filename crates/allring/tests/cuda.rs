//! Calls on CUDA memory. These need a GPU, so `cargo test` skips them; `tests/gpu.sh` runs them.
//!
//! Ranks are dealt out over all the GPUs that there are. The oracle is the one that the host path is
//! held to, so a pass means the host's bits.

mod support;

use std::time::Duration;

use allring::{Buffers, Call, Communicator, DataType, ErrorKind, Op, Options, Scalar};
use allring_cuda::toolkit::Buffer;
use allring_trial::{
    Case, Collective, Data, Device, Failure, Keyword, Operator, Reduction, Rng, Trial,
};
use rustix::process::Signal;
use support::*;

#[derive(Clone, Copy, Debug)]
enum Ranks {
    Threads(usize),
    Processes(usize),
    /// Processes, and how many are on each host.
    Hosts(usize, usize),
}
use Ranks::{Hosts, Processes, Threads};

fn gpu_of(rank: usize) -> usize {
    rank % allring_cuda::device_count().unwrap()
}

fn gpu_options(rank: usize) -> Options {
    options()
        .timeout(Duration::from_secs(std::env::var("DEADLINE").map_or(30, |s| s.parse().unwrap())))
        .cuda_device(gpu_of(rank))
}

/// Starts the processes for `ranks`, in which [`each_gpu_rank`] runs.
fn job(ranks: Ranks) -> Job {
    match ranks {
        Threads(threads) => Job::new(1).set("THREADS", threads),
        Processes(size) => Job::new(size).set("THREADS", 0),
        Hosts(size, each) => (0..size)
            .fold(job(Processes(size)), |job, rank| job.set_on(rank, "NCCL_HOSTID", rank / each)),
    }
}

fn each_gpu_rank(body: impl Fn(Communicator, &Device) + Sync) {
    let with_device = |comm: Communicator| {
        let device = Device::cuda(gpu_of(comm.rank())).unwrap();
        body(comm, &device);
    };
    in_each_rank(|rank, _| match setting("THREADS") {
        0 => with_device(Communicator::from_env_with(&gpu_options(rank)).unwrap()),
        threads => {
            drop(on_threads(&(0..threads).map(gpu_options).collect::<Vec<_>>(), with_device))
        }
    });
}

fn sum<'d>(comm: &Communicator, device: &'d Device, count: usize, seed: u64) -> Trial<'d> {
    Trial::new(Case::new(Collective::AllReduce, comm.size(), count, seed), comm.rank(), device, 0)
        .unwrap()
}

/// Small enough to travel with the hello, for one stage, and for many.
const COUNTS: [usize; 3] = [100, 150_000, 3_000_001];

fn every_type_and_operator(comm: &Communicator, device: &Device, sizes: &[usize]) {
    let (mut shared, mut own) = (Rng::new(comm.size() as u64), Rng::new(comm.rank() as u64));
    for &data_type in DataType::ALL {
        for &operator in Operator::ALL.iter().filter(|operator| operator.accepts(data_type)) {
            for &most in sizes {
                let count = most / data_type.size() / 2 + shared.below(most / data_type.size() / 2);
                let case = Case::random(Collective::AllReduce, comm.size(), count, &mut shared);
                let reduction =
                    Reduction { data_type, operator, data: Data::Awkward, ..case.reduction };
                let shift = if shared.below(3) == 0 { own.below(16) } else { 0 };
                check(comm, device, Case { reduction, ..case }, shift);
            }
        }
        let case = Case::random(
            Collective::Broadcast,
            comm.size(),
            length(&mut shared, 1 << 20),
            &mut shared,
        );
        check(comm, device, case, own.below(16));
    }
}

#[test]
#[ignore = "needs a GPU"]
fn results_match_the_oracle_for_every_type_and_operator() {
    each_gpu_rank(|comm, device| {
        every_type_and_operator(&comm, device, &[20, 9000, 400_000]);
        for data_type in [DataType::F32, DataType::Bf16, DataType::F16, DataType::I64] {
            let case = Case::new(
                Collective::AllReduce,
                comm.size(),
                40_000_007 / comm.size().pow(2).max(4),
                1,
            );
            let reduction = Reduction { data_type, ..case.reduction };
            check(&comm, device, Case { reduction, in_place: data_type.size() == 2, ..case }, 0);
        }
    });
    for ranks in [1, 2, 3, 4, 8, 11].map(Threads).into_iter().chain([2, 3, 4].map(Processes)) {
        job(ranks).run();
    }
}

/// With launches serialised, as they are under compute-sanitizer, no kernel may wait for another.
#[test]
#[ignore = "needs a GPU"]
fn ranks_work_when_launches_are_serialised() {
    each_gpu_rank(|comm, device| {
        every_type_and_operator(&comm, device, &[50, 400_000]);
        sum(&comm, device, 6_000_001, 1).run(&comm).unwrap();
        let mut rng = Rng::new(1);
        for (collective, count) in Case::COLLECTIVES
            .into_iter()
            .flat_map(|collective| [(collective, 77), (collective, 70_001)])
        {
            check(
                &comm,
                device,
                Case::random(collective, comm.size(), count, &mut rng),
                comm.rank(),
            );
        }
    });
    for ranks in [Threads(3), Processes(2)] {
        job(ranks).set("CUDA_LAUNCH_BLOCKING", 1).set("DEADLINE", 120).run();
    }
}

#[test]
#[ignore = "needs a GPU"]
fn a_hundred_thousand_calls_back_to_back_are_all_right() {
    each_gpu_rank(|comm, device| {
        let mut delays = Rng::new(comm.rank() as u64);
        for batch in 0..200u64 {
            let trial = |call: u64| {
                Trial::new(
                    back_to_back_case(batch * 500 + call, comm.size()),
                    comm.rank(),
                    device,
                    0,
                )
            };
            let mut trials: Vec<_> = (0..500).map(|call| trial(call).unwrap()).collect();
            for trial in &mut trials {
                dawdle(&mut delays);
                comm.run(trial.call()).unwrap();
            }
            comm.synchronize().unwrap();
            assert!(trials.iter_mut().all(|trial| trial.wrong().unwrap() == 0), "batch {batch}");
        }
    });
    // Processes that take turns on one GPU would need minutes.
    job(if std::env::var_os("CUDA_MPS_PIPE_DIRECTORY").is_some() {
        Processes(3)
    } else {
        Threads(3)
    })
    .run();
}

#[test]
#[ignore = "needs a GPU"]
fn a_call_returns_before_its_peers_have_made_theirs() {
    each_gpu_rank(|comm, device| {
        sum(&comm, device, 1, 1).run(&comm).unwrap();
        let mut trial = sum(&comm, device, 1000, 2);
        if comm.rank() == 1 {
            await_note("enqueued");
        }
        comm.run(trial.call()).unwrap();
        if comm.rank() == 0 {
            assert!(!device.stream().unwrap().is_idle());
            post("enqueued");
        }
        comm.synchronize().unwrap();
        assert_eq!(trial.wrong().unwrap(), 0);
    });
    for ranks in [Processes(2), Hosts(2, 1)] {
        job(ranks).run();
    }
}

/// Each call reads what the one before it wrote, and nothing but the communicator orders the streams.
#[test]
#[ignore = "needs a GPU"]
fn calls_run_in_issue_order_across_streams_and_graphs() {
    each_gpu_rank(|comm, device| {
        const COUNT: usize = 1 << 20;
        let other = Device::cuda(gpu_of(comm.rank())).unwrap();
        let streams = [device.stream().unwrap(), other.stream().unwrap()];
        let buffer = streams[0].allocate(4 * COUNT).unwrap();
        streams[0].write(&buffer, &1u32.to_ne_bytes().repeat(COUNT)).unwrap();
        let triple = |stream: usize, count| {
            // SAFETY: the buffer and the streams outlive the wait below.
            let buffers = unsafe {
                Buffers::cuda(
                    DataType::U32,
                    buffer.start(),
                    count,
                    buffer.start(),
                    count,
                    streams[stream].handle(),
                )
            };
            let scalar = Scalar::new(if comm.rank() == 0 { 2u32 } else { 1 });
            comm.all_reduce(buffers, Op::PreMulSum(scalar)).map_err(Failure::from)
        };
        let graph = streams[1].capture(|| triple(1, COUNT).and(triple(1, 1))).unwrap();
        for _ in 0..50 {
            triple(0, COUNT).and(triple(1, 1)).and(triple(0, COUNT)).unwrap();
            // SAFETY: as above.
            unsafe { streams[1].replay(&graph) }.unwrap();
        }
        comm.synchronize().unwrap();
        let expected = [
            3u32.wrapping_pow(250).to_ne_bytes().to_vec(),
            3u32.wrapping_pow(150).to_ne_bytes().repeat(COUNT - 1),
        ];
        assert!(streams[0].read(&buffer, 4 * COUNT).unwrap() == expected.concat());
    });
    for ranks in [Threads(2), Processes(2)] {
        job(ranks).run();
    }
}

#[test]
#[ignore = "needs a GPU"]
fn graphs_replay_among_eager_calls() {
    each_gpu_rank(|comm, device| {
        let stream = device.stream().unwrap();
        let mut trials = COUNTS.map(|count| sum(&comm, device, count, count as u64));
        // The communicator's first call is captured too.
        let graph = stream
            .capture(|| {
                trials
                    .iter_mut()
                    .try_for_each(|trial| comm.run(trial.call()).map(drop).map_err(Failure::from))
            })
            .unwrap();
        for round in 0..12 {
            trials.iter_mut().for_each(|trial| trial.reset().unwrap());
            comm.barrier().unwrap();
            // SAFETY: the trials and the communicator outlive the wait below.
            unsafe { stream.replay(&graph) }.unwrap();
            comm.synchronize().unwrap();
            assert!(trials.iter_mut().all(|trial| trial.wrong().unwrap() == 0), "replay {round}");
            for eager in 0..round % 3 {
                sum(&comm, device, COUNTS[(round + eager) % 3], round as u64).run(&comm).unwrap();
            }
        }
    });
    for ranks in [Threads(2), Threads(4), Processes(2), Processes(3)] {
        job(ranks).run();
    }
}

#[test]
#[ignore = "needs a GPU"]
fn a_scalar_on_the_device_is_read_when_the_call_runs() {
    each_gpu_rank(|comm, device| {
        let stream = device.stream().unwrap();
        let [data, scalar] = [8, 8].map(|bytes| stream.allocate(bytes).unwrap());
        // SAFETY: the memory outlives every wait below.
        let call = || unsafe {
            let buffers = device.buffers(DataType::F64, (data.start(), 1), (data.start(), 1));
            Call::all_reduce(
                buffers,
                Op::PreMulSum(Scalar::on_device(DataType::F64, scalar.start())),
            )
        };
        let graph = stream.capture(|| comm.run(call()).map(drop).map_err(Failure::from)).unwrap();
        for factor in [0.5f64, 3.0] {
            stream.write(&data, &10f64.to_ne_bytes()).unwrap();
            stream.write(&scalar, &(factor + comm.rank() as f64).to_ne_bytes()).unwrap();
            comm.barrier().unwrap();
            // SAFETY: as above.
            unsafe { stream.replay(&graph) }.unwrap();
            comm.synchronize().unwrap();
            assert_eq!(stream.read(&data, 8).unwrap(), (20.0 * factor + 10.0).to_ne_bytes());
        }
    });
    for ranks in [Threads(2), Hosts(2, 1)] {
        job(ranks).run();
    }
}

#[test]
#[ignore = "needs a GPU"]
fn a_mismatch_fails_every_rank_and_poisons_the_outputs() {
    each_gpu_rank(|comm, device| {
        let counts: [usize; 2] = [setting("COUNT"), setting("OTHER")];
        let mut trial = sum(&comm, device, counts[usize::from(comm.rank() == 1)], 1);
        let (stream, mut enqueue) =
            (device.stream().unwrap(), || comm.run(trial.call()).map(drop).map_err(Failure::from));
        let graph = setting::<bool>("GRAPH").then(|| stream.capture(&mut enqueue).unwrap());
        comm.barrier().unwrap();
        match &graph {
            // SAFETY: the trial and the communicator outlive the wait below.
            Some(graph) => unsafe { stream.replay(graph) }.unwrap(),
            // A rank may hear of the mismatch while it is still enqueuing.
            None => drop(enqueue()),
        }
        let error = comm.synchronize().unwrap_err();
        assert_blames(&error, ErrorKind::Mismatch, &[0, 1]);
        assert_says(error, &[&format!("({} x f32", counts[0]), &format!("({} x f32", counts[1])]);
        assert!(trial.is_poisoned().unwrap());
    });
    for ranks in [Threads(2), Processes(2), Hosts(2, 1)] {
        for (count, other, graph) in [
            (409_600, 409_598, false),
            (2, 4_000_000, false),
            (0, 1000, false),
            (2, 4_000_000, true),
        ] {
            let outputs =
                job(ranks).set("COUNT", count).set("OTHER", other).set("GRAPH", graph).run();
            assert_says(&outputs[0], &["WARN", "filled its output with 0xFF: mismatched calls"]);
        }
    }
}

/// Rank 1 never replays the graph that the others wait in. Afterwards the context must still work.
#[test]
#[ignore = "needs a GPU"]
fn a_waiting_call_is_released_by_abort_by_its_deadline_and_by_a_peer_that_leaves() {
    each_gpu_rank(|comm, device| {
        let (stream, ending) = (device.stream().unwrap(), setting::<String>("ENDING"));
        let mut trial = sum(&comm, device, setting("COUNT"), 1);
        let graph =
            stream.capture(|| comm.run(trial.call()).map(drop).map_err(Failure::from)).unwrap();
        comm.barrier().unwrap();
        if comm.rank() == 1 {
            await_note("waiting");
            if ending == "leave" {
                drop(comm);
            }
            return await_note("released");
        }
        // SAFETY: the trial and the communicator outlive the wait below.
        unsafe { stream.replay(&graph) }.unwrap();
        std::thread::sleep(Duration::from_millis(50));
        assert!(!stream.is_idle());
        post("waiting");
        if ending == "abort" {
            comm.abort();
        }
        let error = comm.synchronize().unwrap_err();
        match &*ending {
            "abort" => assert_blames(&error, ErrorKind::Cancelled, &[0]),
            "deadline" => assert_blames(&error, ErrorKind::Timeout, &[1]),
            _ => assert_blames(&error, ErrorKind::PeerLost, &[1]),
        }
        assert!(trial.is_poisoned().unwrap());
        assert_eq!(comm.run(trial.call()).unwrap_err().reason(), error.reason());
        post("released");
        let alone = Communicator::local_with(&[gpu_options(0)]).unwrap().remove(0);
        sum(&alone, device, 1000, 1).run(&alone).unwrap();
    });
    for ranks in [Threads(2), Processes(2), Hosts(2, 1)] {
        for (ending, count) in [
            ("abort", COUNTS[0]),
            ("abort", COUNTS[2]),
            ("deadline", COUNTS[1]),
            ("leave", COUNTS[1]),
        ] {
            let deadline = if ending == "deadline" { 3 } else { 30 };
            job(ranks).set("ENDING", ending).set("COUNT", count).set("DEADLINE", deadline).run();
        }
    }
}

#[test]
#[ignore = "needs a GPU"]
fn signalled_a_killed_rank_is_named_and_releases_the_streams() {
    each_gpu_rank(|comm, device| {
        let mut trial = sum(&comm, device, 1_000_000, 1);
        trial.run(&comm).unwrap();
        post(&format!("running-{}", comm.rank()));
        let mut calls =
            std::iter::repeat_with(|| comm.run(trial.call()).and_then(|_| comm.synchronize()));
        assert_blames(&calls.find_map(Result::err).unwrap(), ErrorKind::PeerLost, &[0]);
        device.stream().unwrap().synchronize().unwrap();
    });
    let mut job = job(Processes(3)).start();
    (0..3).for_each(|rank| job.await_note(&format!("running-{rank}")));
    job.signal(0, Signal::KILL);
    job.succeed(1..3);
}

#[test]
#[ignore = "needs a GPU"]
fn host_memory_passed_as_cuda_memory_is_refused() {
    each_gpu_rank(|comm, device| {
        let start = vec![0f32; 4].leak().as_mut_ptr().cast();
        // SAFETY: the call is refused.
        let error = comm
            .all_reduce(unsafe { device.buffers(DataType::F32, (start, 4), (start, 4)) }, Op::Sum)
            .unwrap_err();
        assert_eq!(error.kind(), ErrorKind::InvalidArgument);
        assert_says(error, &["is not CUDA memory"]);
        sum(&comm, device, 4, 1).run(&comm).unwrap();
    });
    job(Threads(1)).run();
}

const EVERYWHERE: [Ranks; 6] =
    [Threads(2), Threads(5), Processes(2), Processes(3), Hosts(2, 1), Hosts(3, 2)];

/// Checks in the log which path the calls took.
fn run_and_check_path(ranks: Ranks) {
    let output = job(ranks)
        .set("NCCL_DEBUG", "INFO")
        .set("NCCL_DEBUG_SUBSYS", "TUNING")
        .run()
        .swap_remove(0);
    let relayed = matches!(ranks, Hosts(..));
    assert_eq!(
        [output.contains("relayed via pinned"), output.contains("via peer memory")],
        [relayed, !relayed]
    );
}

#[test]
#[ignore = "needs a GPU"]
fn every_collective_matches_the_oracle_wherever_the_ranks_are() {
    each_gpu_rank(|comm, device| {
        let (mut rng, mut own) = (Rng::new(comm.size() as u64), Rng::new(comm.rank() as u64));
        for collective in Case::COLLECTIVES {
            for most in [
                1,
                30,
                30,
                3000,
                3000,
                3000,
                40_000,
                40_000,
                40_000,
                150_000,
                1_500_000 / comm.size(),
            ] {
                let case = Case::random(
                    collective,
                    comm.size(),
                    most / 2 + rng.below(most.div_ceil(2)),
                    &mut rng,
                );
                check(&comm, device, case, if rng.below(3) == 0 { own.below(16) } else { 0 });
            }
        }
    });
    EVERYWHERE.into_iter().for_each(run_and_check_path);
    // Relayed calls run the host's algorithms.
    for algorithm in ["halving", "two-level"] {
        job(Hosts(3, 2)).set("ALLRING_ALGO", algorithm).run();
    }
}

/// A message from every rank to every rank, itself included, and a second to the next rank.
struct Exchange {
    /// Whether this rank sends, the peer, the buffer, and the message.
    ends: Vec<(bool, usize, Buffer, Vec<u8>)>,
}

impl Exchange {
    fn new(comm: &Communicator, device: &Device, seed: u64, most: usize) -> Self {
        let (rank, size, stream) = (comm.rank(), comm.size(), device.stream().unwrap());
        let all = (0..size * size)
            .map(|pair| (pair / size, pair % size))
            .chain((0..size).map(|from| (from, (from + 1) % size)));
        let mut ends = Vec::new();
        for (number, (from, to)) in all.enumerate() {
            let mut rng = Rng::new(Rng::at(seed, number as u64));
            let data: Vec<_> = (0..length(&mut rng, most)).map(|_| rng.bits() as u8).collect();
            for (sends, peer) in [(true, to), (false, from)]
                .into_iter()
                .filter(|end| rank == if end.0 { from } else { to })
            {
                ends.push((sends, peer, stream.allocate(data.len()).unwrap(), data.clone()));
            }
        }
        Self { ends }
    }

    fn reset(&self, device: &Device) {
        for (sends, _, buffer, data) in &self.ends {
            device
                .stream()
                .unwrap()
                .write(buffer, &if *sends { data.clone() } else { vec![0; data.len()] })
                .unwrap();
        }
    }

    fn calls<'a>(
        &'a self,
        comm: &'a Communicator,
        device: &'a Device,
    ) -> impl Iterator<Item = (&'a Communicator, Call<'a>)> {
        self.ends.iter().map(move |(sends, peer, buffer, data)| {
            let span = (buffer.start(), data.len());
            // SAFETY: the tests wait for the calls before they drop the exchange.
            let buffers = unsafe { device.buffers(DataType::U8, span, span) };
            (
                comm,
                if *sends {
                    Call::send(buffers, *peer, 0)
                } else {
                    Call::receive(buffers, *peer, 0)
                },
            )
        })
    }

    fn assert_arrived(&self, device: &Device) {
        for (_, peer, buffer, data) in &self.ends {
            assert!(
                device.stream().unwrap().read(buffer, data.len()).unwrap() == *data,
                "{} bytes with rank {peer}",
                data.len()
            );
        }
    }
}

#[test]
#[ignore = "needs a GPU"]
fn every_call_runs_in_a_group_and_in_a_graph_among_eager_calls() {
    each_gpu_rank(|comm, device| {
        let (stream, mut rng) = (device.stream().unwrap(), Rng::new(4));
        let exchange = Exchange::new(&comm, device, 1, 3_000_000);
        let trial = |collective| {
            Trial::new(
                Case::random(collective, comm.size(), length(&mut rng, 100_000), &mut rng),
                comm.rank(),
                device,
                0,
            )
        };
        let mut trials = Case::COLLECTIVES.map(trial).map(Result::unwrap);
        let enqueue = |trials: &mut [Trial]| {
            let collectives = trials.iter_mut().map(|trial| (&comm, trial.call()));
            allring::group(collectives.chain(exchange.calls(&comm, device)))
                .map(drop)
                .map_err(Failure::from)
        };
        comm.barrier().unwrap();
        let graph = stream.capture(|| enqueue(&mut trials)).unwrap();
        for replay in [true, false, true, true, false] {
            trials.iter_mut().for_each(|trial| trial.reset().unwrap());
            exchange.reset(device);
            comm.barrier().unwrap();
            if replay {
                // SAFETY: the buffers and the communicator outlive the wait below.
                unsafe { stream.replay(&graph) }.unwrap()
            } else {
                enqueue(&mut trials).unwrap()
            }
            comm.synchronize().unwrap();
            assert!(trials.iter_mut().all(|trial| trial.wrong().unwrap() == 0));
            exchange.assert_arrived(device);
        }
        comm.barrier().unwrap();
    });
    EVERYWHERE.into_iter().for_each(run_and_check_path);
}

#[test]
#[ignore = "needs a GPU"]
fn one_thread_drives_all_its_ranks_on_one_stream() {
    in_each_rank(|_, _| {
        let ranks = Communicator::local_with(&vec![gpu_options(0); 3]).unwrap();
        let device = Device::cuda(gpu_of(0)).unwrap();
        for count in COUNTS {
            let mut trials: Vec<_> =
                ranks.iter().map(|comm| sum(comm, &device, count, 1)).collect();
            let exchanges: Vec<_> = ranks
                .iter()
                .map(|comm| Exchange::new(comm, &device, count as u64, count))
                .collect();
            exchanges.iter().for_each(|exchange| exchange.reset(&device));
            allring::group(ranks.iter().zip(&mut trials).map(|(comm, trial)| (comm, trial.call())))
                .unwrap();
            allring::group(
                ranks
                    .iter()
                    .zip(&exchanges)
                    .flat_map(|(comm, exchange)| exchange.calls(comm, &device)),
            )
            .unwrap();
            assert!(trials.iter_mut().all(|trial| trial.wrong().unwrap() == 0));
            exchanges.iter().for_each(|exchange| exchange.assert_arrived(&device));
        }
    });
    Job::new(1).run();
}

#[test]
#[ignore = "needs a GPU"]
fn requests_and_splits_work_and_idle_communicators_take_no_device_memory() {
    each_gpu_rank(|world, device| {
        let parts: Vec<_> = (0..128)
            .map(|key| world.split(Some(0), key * (1 - world.rank() as i64)).unwrap().unwrap())
            .collect();
        let (comm, mut trial) = (&parts[77], sum(&parts[77], device, COUNTS[2], 1));
        allring::scope(|scope| {
            let request = scope.start(comm, trial.call())?;
            eventually("the stream to pass the call", || request.is_done().then_some(()));
            Ok(())
        })
        .unwrap();
        assert_eq!((comm.rank(), trial.wrong().unwrap()), (1 - world.rank(), 0));
    });
    let output = job(Processes(2))
        .set("NCCL_DEBUG", "INFO")
        .set("NCCL_DEBUG_SUBSYS", "ALLOC")
        .run()
        .swap_remove(0);
    assert_eq!(output.matches("of staging").count(), 1);
}

#[test]
#[ignore = "needs a GPU"]
fn a_mismatched_receive_and_one_whose_sender_has_left_are_errors() {
    each_gpu_rank(|comm, device| {
        let (stream, leaves) = (device.stream().unwrap(), setting::<bool>("LEAVES"));
        let buffer = stream.allocate(2000).unwrap();
        let transfer = |len| {
            // SAFETY: the buffer outlives the wait.
            let buffers = unsafe {
                device.buffers(DataType::U8, (buffer.start(), len), (buffer.start(), len))
            };
            comm.run(if comm.rank() == 0 {
                Call::send(buffers, 1, 0)
            } else {
                Call::receive(buffers, 0, 0)
            })
            .and_then(|_| comm.synchronize())
        };
        transfer(1000).unwrap();
        match (comm.rank(), leaves) {
            (0, true) => return,
            (0, false) => drop(transfer(1000).and_then(|()| comm.barrier())),
            (_, true) => assert_blames(&transfer(2000).unwrap_err(), ErrorKind::PeerLost, &[0]),
            (_, false) => assert_says(
                transfer(2000).unwrap_err(),
                &["#2 send(1000 x u8", "#2 receive(2000 x u8"],
            ),
        }
        assert!(comm.rank() == 0 || stream.read(&buffer, 2000).unwrap() == [0xff; 2000]);
    });
    for ranks in [Processes(2), Hosts(2, 1)] {
        for leaves in [false, true] {
            job(ranks).set("LEAVES", leaves).run();
        }
    }
}

#[test]
#[ignore = "needs a GPU"]
fn a_grouped_receive_does_not_hold_up_the_sends_that_it_answers() {
    each_gpu_rank(|comm, device| {
        let stream = device.stream().unwrap();
        let buffers = [(); 3].map(|()| stream.allocate(4).unwrap());
        buffers.iter().zip(1..).for_each(|(buffer, value)| {
            stream.write(buffer, &[value + 10 * comm.rank() as u8; 4]).unwrap()
        });
        // SAFETY: the buffers outlive the reads below.
        let whole = |index: usize| unsafe {
            device.buffers(DataType::U8, (buffers[index].start(), 4), (buffers[index].start(), 4))
        };
        if comm.rank() == 0 {
            let calls = [
                Call::send(whole(0), 1, 0),
                Call::send(whole(1), 1, 0),
                Call::receive(whole(2), 1, 0),
            ];
            allring::group(calls.map(|call| (&comm, call))).unwrap();
        } else {
            for call in [
                Call::receive(whole(0), 0, 0),
                Call::receive(whole(1), 0, 0),
                Call::send(whole(2), 0, 0),
            ] {
                comm.run(call).unwrap();
            }
        }
        comm.synchronize().unwrap();
        assert_eq!(buffers.each_ref().map(|buffer| stream.read(buffer, 4).unwrap()[3]), [1, 2, 13]);
    });
    for ranks in [Threads(2), Processes(2), Hosts(2, 1)] {
        job(ranks).run();
    }
}
