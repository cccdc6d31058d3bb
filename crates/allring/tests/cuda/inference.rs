//! Narrowing, the fused all-reduce, windows and one-sided calls.

use std::num::NonZero;

use allring::Window;
use allring_testkit::{CheckedNorm, NormCase};

use super::*;
use crate::inference_checks::{self as checks, PutRig, on};

fn shareable(comm: &Communicator) -> TestDevice {
    TestDevice::shareable(gpu_of(comm.rank()), real_or_simulated(128, 16) << 20).unwrap()
}

/// Registers all of a new shareable device, whose buffers then have different offsets on each rank.
fn register_all(comm: &Communicator, device: &TestDevice) -> Window {
    let TestDevice::Shareable { bytes, .. } = device else { unreachable!() };
    // SAFETY: each test drops the window before the device, and nothing is put into it.
    let window = unsafe { device.register(comm, &mut device.allocate(*bytes).unwrap()) }.unwrap();
    device.allocate(1000 * comm.rank()).unwrap();
    window
}

fn in_window(comm: &Communicator, body: impl FnOnce(&TestDevice)) {
    let device = shareable(comm);
    let window = register_all(comm, &device);
    body(&device);
    drop(window);
    // Freeing waits for the GPU, which threads may share.
    comm.barrier().unwrap();
}

/// Rows of 4,096 that are too many for the LL protocol, and few enough for one kernel.
fn fused_rows() -> usize {
    real_or_simulated(40, 7)
}

fn uses_windows_directly(ranks: RankLayout) -> bool {
    !is_scheduled(ranks) && (ranks.size() <= gpu_count() || under_mps())
}

#[test]
#[ignore = "needs a GPU"]
fn a_row_has_the_hosts_bits_in_any_batch_on_every_gpu() {
    each_gpu_rank(|comm, plain| {
        let hiddens = real_or_simulated(
            &[1, 7, 100, 1024, 2880, 4096, 7168, 8200, 16_384, 50_000][..],
            &[7, 2880, 8200],
        );
        let largest = real_or_simulated(4_000_000, 600_000 / comm.size().max(2));
        checks::narrowing_rounds_once(&comm, plain, &[5, 9001, largest + 1]);
        checks::a_row_has_the_same_bits_in_any_batch(&comm, plain, hiddens, largest);
        if !is_simulated() || setting("DIRECTLY") {
            in_window(&comm, |device| {
                checks::narrowing_rounds_once(&comm, device, &[largest + 3]);
                let mut rng = Rng::new(9);
                for shift in [0, 0, 0, 0, comm.rank()] {
                    let case = NormCase::random(2048, fused_rows(), &mut rng);
                    CheckedNorm::new(case, &comm, device, shift).unwrap().run(&comm).unwrap();
                }
                checks::a_row_has_the_same_bits_in_any_batch(&comm, device, hiddens, largest + 1);
            });
        }
    });
    let usual = real_or_simulated(
        &[Threads(1), Threads(3), Processes(2), Processes(4), Hosts(4, 2)][..],
        &[Threads(2), Processes(2), Hosts(4, 2)],
    );
    for ranks in layouts(usual.iter().copied())
        .filter(|&ranks| !is_simulated() || gpu_count() <= 2 || matches!(ranks, Processes(_)))
    {
        let directly = matches!(ranks, Processes(_)) && uses_windows_directly(ranks);
        let job = job(ranks)
            .set("DIRECTLY", directly)
            .set("NCCL_DEBUG", "INFO")
            .set("NCCL_DEBUG_SUBSYS", "TUNING");
        let is_direct = |line: &str| line.contains("rms-norm") && line.contains("Direct kernel");
        assert!(job.run()[0].lines().any(is_direct) || !directly);
    }
}

#[test]
#[ignore = "needs a GPU"]
fn collectives_on_windows_match_the_oracle_whatever_the_peers_use() {
    each_gpu_rank(|comm, plain| {
        let (mut rng, mut own, size) = (Rng::new(3), Rng::new(comm.rank() as u64), comm.size());
        let count = real_or_simulated(1_200_000, 300_000) / size;
        in_window(&comm, |first| {
            let mut limited = sum(&comm, first, 150_000, 1);
            comm.run(limited.call().max_cuda_blocks(NonZero::new(1))).unwrap();
            comm.synchronize().unwrap();
            assert_eq!(limited.wrong().unwrap(), 0);
            for collective in Case::COLLECTIVES {
                let case = Case::random(collective, size, count + rng.below(999), &mut rng);
                check(&comm, first, case, if rng.below(3) == 0 { own.below(16) } else { 0 });
            }
            in_window(&comm, |second| {
                for device in [plain, second].map(|odd| if comm.rank() == 1 { odd } else { first })
                {
                    sum(&comm, device, count, rng.bits()).run(&comm).unwrap();
                    let case = NormCase::random(4096, fused_rows(), &mut rng);
                    CheckedNorm::new(case, &comm, device, 0).unwrap().run(&comm).unwrap();
                }
            });
        });
    });
    for ranks in real_or_simulated(&[Processes(2), Processes(3), Threads(2)][..], &[Processes(2)]) {
        let output = job(*ranks).set("NCCL_DEBUG", "INFO").set("NCCL_DEBUG_SUBSYS", "TUNING").run();
        assert!(output[0].contains("Direct kernel") || !uses_windows_directly(*ranks));
        assert!(output[0].contains("on 1 blocks") || is_scheduled(*ranks));
    }
}

#[test]
#[ignore = "needs a GPU"]
fn puts_to_another_host_that_nobody_waits_for_hold_up_their_sender() {
    const BYTES: usize = 1 << 20;
    each_gpu_rank(|comm, device| {
        let mut rig = PutRig::new(&comm, device, BYTES);
        if comm.rank() == 1 {
            return await_flag("failed");
        }
        let put = (0..200).try_for_each(|_| comm.run(rig.put(1, 0, BYTES)).map(drop));
        let error = failure(put.and_then(|()| comm.synchronize()));
        set_flag("failed");
        assert_blames(&error, ErrorKind::Timeout, &[1]);
    });
    job(Hosts(2, 1)).set("ALLRING_TIMEOUT", 5).run();
}

#[test]
#[ignore = "needs a GPU"]
fn a_graph_repeats_fused_calls_puts_and_waits() {
    each_gpu_rank(|comm, _| {
        let puts = shareable(&comm);
        let (mut rig, peer) = (PutRig::new(&comm, &puts, 100_000), 1 - comm.rank());
        in_window(&comm, |device| {
            let (stream, mut rng) = (device.stream().unwrap(), Rng::new(5));
            let mut norms = [1, fused_rows()].map(|rows| {
                CheckedNorm::new(NormCase::random(4096, rows, &mut rng), &comm, device, 0).unwrap()
            });
            let fused = stream
                .capture(|| {
                    norms
                        .iter_mut()
                        .try_for_each(|norm| Ok::<_, Failure>(_ = comm.run(norm.call()?)?))
                })
                .unwrap();
            let exchange = puts
                .stream()
                .unwrap()
                .capture(|| {
                    comm.run(rig.put(peer, 0, 100_000))?;
                    Ok::<_, Failure>(_ = comm.run(on(&puts, Call::wait_signal(peer, 1)))?)
                })
                .unwrap();
            for round in 2..real_or_simulated(8, 4) {
                norms.iter_mut().for_each(|norm| norm.reset().unwrap());
                rig.input.write(&[round; 100_000]).unwrap();
                for (stream, graph) in [(stream, &fused), (puts.stream().unwrap(), &exchange)] {
                    comm.barrier().unwrap();
                    // SAFETY: the buffers, the windows and the communicator outlive the wait below.
                    unsafe { stream.replay(graph) }.unwrap();
                    comm.synchronize().unwrap();
                }
                norms.iter().for_each(|norm| norm.verify().unwrap());
                assert!(rig.memory.read().unwrap() == [round; 100_000]);
            }
        });
    });
    distinct([Threads(2), Processes(2), Hosts(2, 1)]).for_each(|ranks| drop(job(ranks).run()));
}

#[test]
#[ignore = "needs a GPU"]
fn a_failed_fused_call_leaves_nan() {
    each_gpu_rank(|comm, _| {
        let device = shareable(&comm);
        let _window = register_all(&comm, &device);
        let case = NormCase::random(
            2048 << comm.rank(),
            setting::<usize>("ROWS") >> comm.rank(),
            &mut Rng::new(1),
        );
        let (mut norm, stream) =
            (CheckedNorm::new(case, &comm, &device, 0).unwrap(), device.stream().unwrap());
        let graph = stream.capture(|| Ok::<_, Failure>(_ = comm.run(norm.call()?)?)).unwrap();
        file_barrier_of(&comm, "captured");
        // SAFETY: the buffers, the window and the communicator outlive the wait below.
        unsafe { stream.replay(&graph) }.unwrap();
        assert_blames(&comm.synchronize().unwrap_err(), ErrorKind::Mismatch, &[0, 1]);
        assert!(norm.is_poisoned().unwrap());
    });
    for ranks in distinct([Processes(2), Hosts(2, 1)]) {
        [2, 2 * fused_rows()].iter().for_each(|rows| drop(job(ranks).set("ROWS", rows).run()));
    }
}

/// Rank 0 deregisters and frees its part with calls in flight. The peer's mapping keeps the memory.
#[test]
#[ignore = "needs a GPU"]
fn freeing_a_window_during_a_call_corrupts_nothing() {
    each_gpu_rank(|comm, plain| {
        let device = shareable(&comm);
        let window = register_all(&comm, &device);
        let mut checked_call = sum(&comm, &device, counts()[1], 1);
        if comm.rank() == 1 {
            await_flag("enqueuing");
            std::thread::sleep(Duration::from_millis(200));
            checked_call.run(&comm).unwrap();
        } else {
            set_flag("enqueuing");
            comm.run(checked_call.call()).unwrap();
            drop((window, checked_call));
            drop(device);
        }
        sum(&comm, plain, counts()[1], 2).run(&comm).unwrap();
    });
    job(Processes(2)).run();
}

#[test]
#[ignore = "needs a GPU"]
fn signalled_a_peer_that_dies_in_calls_on_a_window_or_before_a_signal_is_named() {
    each_gpu_rank(|comm, _| {
        let device = shareable(&comm);
        if setting("WAITS") {
            return checks::a_wait_names_a_peer_that_never_signals(comm, &device);
        }
        let _window = register_all(&comm, &device);
        let mut norm = CheckedNorm::new(
            NormCase::random(4096, fused_rows(), &mut Rng::new(2)),
            &comm,
            &device,
            0,
        )
        .unwrap();
        let error = loop {
            norm.reset().unwrap();
            match norm.run(&comm) {
                Ok(()) if comm.rank() == 0 => set_flag("idle"),
                Ok(()) => {}
                Err(error) => break error,
            }
        };
        assert_blames(&error.downcast().unwrap(), ErrorKind::PeerLost, &[1]);
        device.stream().unwrap().synchronize().unwrap();
        let alone = comm.shrink().unwrap().communicator;
        sum(&alone, &device, 1000, 1).run(&alone).unwrap();
    });
    for waits in [false, true] {
        let mut job = job(Processes(2)).set("WAITS", waits).set("ENDING", "kill").start();
        job.await_flag("idle");
        job.signal(1, Signal::KILL);
        job.succeed([0]);
    }
}

#[test]
#[ignore = "needs a GPU"]
fn puts_arrive_before_their_signals() {
    each_gpu_rank(|comm, _| {
        let (device, long) = (shareable(&comm), real_or_simulated(5_000_001, 1_100_001));
        checks::puts_arrive_before_their_signals(&comm, &device, &[1, 0, 999, long / 2, 70_000]);
        if comm.size() == 2 {
            checks::a_put_needs_no_call_from_its_target(&comm, &device, 3 * long);
        }
    });
    distinct([Threads(2), Processes(2), Hosts(2, 1), Hosts(3, 2)])
        .for_each(|ranks| drop(job(ranks).run()));
}

#[test]
#[ignore = "needs a GPU"]
fn a_late_put_and_a_wait_in_vain_are_errors() {
    each_gpu_rank(|comm, _| {
        let device = shareable(&comm);
        match &*setting::<String>("ENDING") {
            "late" => checks::a_put_into_a_deregistered_window_writes_nothing(&comm, &device),
            _ => checks::a_wait_names_a_peer_that_never_signals(comm, &device),
        }
    });
    for ranks in distinct([Processes(2), Hosts(2, 1)]) {
        for (ending, deadline) in [("late", 30), ("leave", 30), ("deadline", 4)] {
            job(ranks).set("ENDING", ending).set("DEADLINE", deadline).run();
        }
    }
}
