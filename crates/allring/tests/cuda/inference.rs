//! Narrowing, the fused all-reduce, windows and one-sided calls.

use std::num::NonZero;

use allring::Window;
use allring_testkit::{CheckedNorm, NormCase, Quantization};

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

/// How many rows of 4,096 two ranks' fused kernels take in one shot, and in two shots of several tiles.
fn fused_rows() -> [usize; 2] {
    real_or_simulated([40, 1100], [7, 70])
}

/// A case that does not narrow, as the fused kernels need.
fn fusable(hidden: usize, rows: usize, rng: &mut Rng) -> NormCase {
    NormCase { narrows: false, ..NormCase::random(hidden, rows, rng) }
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
                    let case = NormCase::random(2048, fused_rows()[0], &mut rng);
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
        job(ranks).set("DIRECTLY", directly).run();
    }
}

/// Checks one call, and then that calls with no wait between them do what they do with one.
fn check_repeated(comm: &Communicator, device: &TestDevice, case: NormCase, shifts: [usize; 6]) {
    let mut norm = CheckedNorm::with_shifts(case, comm, device, shifts).unwrap();
    norm.run(comm).unwrap();
    comm.run(norm.call().unwrap()).unwrap();
    comm.synchronize().unwrap();
    let due = norm.contents().unwrap();
    norm.reset().unwrap();
    // It uses the same slots, without first waiting for the peers.
    let mut staged = sum(comm, device, real_or_simulated(100_000, 5000), case.seed);
    comm.run(norm.call().unwrap()).unwrap();
    comm.run(norm.call().unwrap()).unwrap();
    staged.run(comm).unwrap();
    assert!(norm.contents().unwrap() == due, "{case:?}");
}

#[test]
#[ignore = "needs a GPU"]
fn the_fused_kernels_give_the_hosts_bits_on_every_gpu_whatever_each_rank_uses() {
    each_gpu_rank(|comm, plain| {
        let mut rng = Rng::new(comm.size() as u64);
        // The rows, and how many times 512 bytes each has.
        let shapes = real_or_simulated(
            &[(5, 32), (130, 3), (37, 16), (61, 32), (271, 14), (7001, 1), (650, 28), (131, 32)][..],
            &[(3, 32), (17, 3), (15, 14), (13, 32), (1101, 1)],
        );
        let is_last = comm.rank() + 1 == comm.size();
        for (index, &(rows, segments)) in shapes.iter().enumerate() {
            // First all ranks use a window. Then the last is outside it, or has an array that is not aligned.
            for is_uniform in [true, false] {
                let mut case = fusable(0, rows, &mut rng);
                case.hidden = 512 * segments / case.data_type.size();
                let (is_outside, mut shifts) = (index % 3 == 0, [0; 6]);
                case.in_place = is_uniform || case.in_place && index % 3 != 1;
                if !is_outside {
                    shifts[if index % 3 == 1 { 0 } else { 1 + rng.below(5) }] = 1 + rng.below(7);
                }
                in_window(&comm, |window| match is_last && !is_uniform {
                    true => {
                        check_repeated(&comm, if is_outside { plain } else { window }, case, shifts)
                    }
                    false => check_repeated(&comm, window, case, [0; 6]),
                });
            }
        }
    });
    let usual = real_or_simulated(
        &[Processes(2), Processes(4), Processes(8), Threads(2)][..],
        &[Processes(2), Threads(2)],
    );
    for ranks in layouts(usual.iter().copied()) {
        let is_fused = matches!(ranks, Processes(_)) || ranks.size() <= gpu_count();
        let is_wanted = gpu_count() <= 2 || matches!(ranks, Processes(_));
        if !(is_fused && is_wanted && uses_windows_directly(ranks)) {
            continue;
        }
        let job = job(ranks).set("NCCL_DEBUG", "INFO").set("NCCL_DEBUG_SUBSYS", "TUNING");
        let output = job.run().pop().unwrap();
        for protocol in ["Direct kernel", "Simple kernel"] {
            let lines = output.lines().filter(|line| line.contains(protocol)).collect::<String>();
            assert_says(lines, &["fused in one shot", "fused in two shots"]);
        }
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
                    let case = fusable(4096, fused_rows()[0], &mut rng);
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
            let mut norms = [1, fused_rows()[0], fused_rows()[1]].map(|rows| {
                CheckedNorm::new(fusable(4096, rows, &mut rng), &comm, device, 0).unwrap()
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
        let (hidden, rows) = (2048 << comm.rank(), setting::<usize>("ROWS") >> comm.rank());
        let case = fusable(hidden, rows, &mut Rng::new(1));
        let case = NormCase { quantization: Quantization::PerRow, ..case };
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
        for rows in [1].iter().chain(&fused_rows()) {
            job(ranks).set("ROWS", 2 * rows).run();
        }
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
        if setting::<usize>("ROWS") == 0 {
            return checks::a_wait_names_a_peer_that_never_signals(comm, &device);
        }
        let _window = register_all(&comm, &device);
        let case = fusable(4096, setting("ROWS"), &mut Rng::new(2));
        let mut norm = CheckedNorm::new(case, &comm, &device, 0).unwrap();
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
    for rows in [0].iter().chain(&fused_rows()) {
        let mut job = job(Processes(2)).set("ROWS", rows).set("ENDING", "kill").start();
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
