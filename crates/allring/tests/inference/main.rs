//! Narrowing, the fused all-reduce, windows and one-sided calls, on host memory.

mod checks;
#[path = "../support/mod.rs"]
mod support;

use allring::{Buffers, Call, Communicator, ErrorKind, F8E4M3, Op, RmsNorm, bf16};
use allring_testkit::TestDevice;
use rustix::process::Signal;
use support::*;

#[test]
fn narrowed_and_fused_results_match_the_oracle_on_any_placement() {
    with_each_rank(|comm| {
        for device in [TestDevice::Host, TestDevice::Shared] {
            checks::narrowing_rounds_once(&comm, &device, &[0, 5, 777, 9001, 300_003]);
            let hiddens = [1, 7, 16, 100, 2880, 4096, 8200, 17_000];
            checks::a_row_has_the_same_bits_in_any_batch(&comm, &device, &hiddens, 300_000);
        }
    });
    for size in [1, 2, 3] {
        Job::new(size).run();
    }
    Job::over(3, "tcp").run();
    (0..4).fold(Job::new(4), |job, rank| job.set_on(rank, "NCCL_HOSTID", rank / 2)).run();
}

#[test]
fn bad_arguments_of_a_fused_call_are_refused_and_lose_nothing() {
    let comm = &Communicator::local(1).unwrap()[0];
    let (mut data, mut residual, weight) = ([1f32; 8], [2f32; 8], [1f32; 4]);
    let mut refuses = |norm: RmsNorm<'_>, text: &str| {
        let error = failure(comm.run(Call::all_reduce_rms_norm(&mut data, norm)));
        assert_eq!(error.kind(), ErrorKind::InvalidArgument);
        assert_says(error, &[text]);
    };
    refuses(RmsNorm::new(&mut residual, &weight[..3], 0.0), "8 elements are not whole rows of 3");
    refuses(RmsNorm::new(&mut residual, &weight[..0], 0.0), "a row cannot have 0 elements");
    refuses(RmsNorm::new(&mut residual[..4], &weight, 0.0), "the residual has 4 elements, not 8");
    refuses(RmsNorm::new(&mut residual, &[bf16::ONE; 4], 0.0), "the weight is bf16, not f32");
    refuses(RmsNorm::new(&mut residual, &weight, f32::NAN), "epsilon cannot be NaN");
    let (mut quantized, mut scales) = ([F8E4M3::default(); 8], [0f32; 1]);
    let per_row =
        RmsNorm::new(&mut residual, &weight, 0.0).quantize_per_row(&mut quantized, &mut scales);
    refuses(per_row, "the scale has 1 elements, not 2");
    assert_eq!((data, residual), ([1.0; 8], [2.0; 8]));
    assert_says(failure(Buffers::narrowing(&[0f64], &mut [0f32])), &["not f64 to f32"]);
}

#[test]
fn ranks_that_differ_in_row_length_or_in_narrowing_are_named() {
    for differs_in_rows in [true, false] {
        on_threads(&[options(), options()], |comm| {
            let (mut data, mut residual, weight) = ([bf16::ONE; 8], [bf16::ONE; 8], [bf16::ONE; 8]);
            let norm = RmsNorm::new(&mut residual, &weight[..4 << comm.rank()], 0.0);
            let call = match (differs_in_rows, comm.rank()) {
                (true, _) => Call::all_reduce_rms_norm(&mut data, norm),
                (false, 0) => Call::all_reduce(&mut data, Op::Sum),
                (false, _) => {
                    Call::all_reduce(Buffers::narrowing(&[1f32; 8], &mut data).unwrap(), Op::Sum)
                }
            };
            assert_blames(&failure(comm.run(call)), ErrorKind::Mismatch, &[0, 1]);
        });
    }
}

#[test]
fn puts_arrive_before_their_signals() {
    with_each_rank(|comm| {
        checks::puts_arrive_before_their_signals(
            &comm,
            &TestDevice::Host,
            &[1, 0, 999, 70_000, 3_000_001, 8],
        );
    });
    Job::over_each(3).into_iter().for_each(|job| drop(job.run()));
}

#[test]
fn a_put_needs_no_call_from_its_target() {
    with_each_rank(|comm| {
        checks::a_put_needs_no_call_from_its_target(&comm, &TestDevice::Host, 64 << 20)
    });
    Job::over_each(2).into_iter().for_each(|job| drop(job.run()));
}

#[test]
fn a_wait_names_a_peer_that_is_dead_gone_or_absent() {
    with_each_rank(|comm| checks::a_wait_names_a_peer_that_never_signals(comm, &TestDevice::Host));
    for transport in TRANSPORTS {
        Job::over(2, transport).set("ENDING", "leave").run();
        Job::over(2, transport).set("ENDING", "deadline").set("ALLRING_TIMEOUT", 3).run();
        let mut job = Job::over(2, transport).set("ENDING", "kill").start();
        job.await_flag("idle");
        job.signal(1, Signal::KILL);
        job.succeed([0]);
    }
}

#[test]
fn a_put_into_a_deregistered_window_writes_nothing() {
    with_each_rank(|comm| {
        checks::a_put_into_a_deregistered_window_writes_nothing(&comm, &TestDevice::Host)
    });
    Job::over_each(2).into_iter().for_each(|job| drop(job.run()));
}

#[test]
fn a_long_put_fails_at_once_if_its_target_has_no_window_left() {
    on_threads(&[options(), options()], |comm| {
        let mut rig = checks::PutRig::new(&comm, &TestDevice::Host, 32 << 20);
        if comm.rank() == 1 {
            drop(rig.window);
            comm.barrier().unwrap();
            eventually("the failure", || comm.check().err());
        } else {
            comm.barrier().unwrap();
            let _ = comm.run(rig.put(1, 0, 32 << 20));
            assert_says(eventually("the failure", || comm.check().err()), &["has deregistered"]);
        }
    });
}

#[test]
fn a_window_works_only_with_its_own_communicator() {
    let comms = [(); 2].map(|()| Communicator::local(1).unwrap().remove(0));
    let mut rig = checks::PutRig::new(&comms[0], &TestDevice::Host, 8);
    assert_says(
        failure(comms[1].run(rig.put(0, 0, 8))),
        &["not registered with this communicator"],
    );
    comms[1].barrier().unwrap();
}
