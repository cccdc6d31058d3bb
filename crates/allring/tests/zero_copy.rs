//! Calls whose peers read the buffers where they are: shared buffers, and ordinary ones that are pulled.

mod support;

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::time::Duration;

use allring::{Algorithm, Call, CancelToken, Communicator, ErrorKind, Op, SharedBuffer};
use allring_testkit::{Case, Collective, Keyword, Rng, TestDevice};
use rustix::process::{Resource, Rlimit, Signal, setrlimit};
use support::*;

/// The bytes of this process's mappings of links and of the host's segment that it has touched.
fn staged_bytes() -> usize {
    let maps = fs::read_to_string("/proc/self/smaps").unwrap();
    let field = |text: &str, name| {
        let (_, rest) = text.split_once(name).unwrap();
        rest.split_whitespace().next().unwrap().parse::<usize>().unwrap() << 10
    };
    let mappings = maps.split("memfd:allring").skip(1);
    mappings.filter(|text| field(text, "Size:") < 4 << 20).map(|text| field(text, "Rss:")).sum()
}

#[test]
fn any_mix_of_shared_and_ordinary_buffers_matches_the_oracle() {
    with_each_rank(|comm| {
        let (mut rng, mut own) = (Rng::new(setting("SEED")), Rng::new(comm.rank() as u64));
        for (collective, max) in
            Case::COLLECTIVES.into_iter().flat_map(|c| [(c, 6000), (c, 90_000)])
        {
            let case =
                Case::random(collective, comm.size(), max / 2 + rng.below(max / 2), &mut rng);
            let device = if own.below(4) == 0 { TestDevice::Host } else { TestDevice::Shared };
            random_delay(&mut own);
            check(&comm, &device, case, own.below(16));
        }
    });
    let job = |size| Job::new(size).set("SEED", std::process::id() as usize + size);
    for size in [2, 3, 5] {
        job(size).run();
    }
    // A ring has its own order.
    for algorithm in
        Algorithm::ALL.iter().filter(|a| !matches!(a, Algorithm::Ring | Algorithm::Switch))
    {
        let job = job(6).set("ALLRING_ALGO", algorithm);
        job.set_on(3, "NCCL_HOSTID", "other").set_on(5, "NCCL_HOSTID", "other").run();
    }
}

#[test]
fn collectives_on_shared_buffers_stage_nothing() {
    with_each_rank(|comm| {
        // A reduce's partial results are in no buffer of the program's.
        for collective in Case::COLLECTIVES.into_iter().filter(|&one| one != Collective::Reduce) {
            let case = Case::new(collective, comm.size(), 1 << 20, 1);
            check(&comm, &TestDevice::Shared, case, 0);
        }
        let headers = (96 << 10) + 8 * allring_os::page_size();
        assert!(staged_bytes() < headers, "{}", staged_bytes());
        check(
            &comm,
            &TestDevice::Host,
            Case::new(Collective::AllReduce, comm.size(), 1 << 20, 1),
            0,
        );
        assert!(staged_bytes() > headers, "{}", staged_bytes());
    });
    Job::new(2).run();
    Job::new(4).run();
}

const REFUSE: u32 = libc::SECCOMP_RET_ERRNO | libc::EPERM as u32;

/// Gives a system call a seccomp `action` from now on, as some containers do.
fn forbid(call: libc::c_long, action: u32) {
    let step = |code: u32, k: u32, jf| libc::sock_filter { code: code as u16, jt: 0, jf, k };
    let mut steps = [
        step(libc::BPF_LD | libc::BPF_W | libc::BPF_ABS, 0, 0),
        step(libc::BPF_JMP | libc::BPF_JEQ, call as u32, 1),
        step(libc::BPF_RET, action, 0),
        step(libc::BPF_RET, libc::SECCOMP_RET_ALLOW, 0),
    ];
    let program = libc::sock_fprog { len: 4, filter: steps.as_mut_ptr() };
    // SAFETY: the program lives until the call returns.
    unsafe {
        assert_eq!(libc::prctl(libc::PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0), 0);
        assert_eq!(libc::prctl(libc::PR_SET_SECCOMP, libc::SECCOMP_MODE_FILTER, &program), 0);
    }
}

#[test]
fn pulls_that_are_forbidden_at_any_time_become_copies() {
    with_each_rank(|comm| {
        for round in 0..5 {
            if round == setting::<usize>("FORBIDDEN_FROM") && comm.rank() == 1 {
                forbid(libc::SYS_process_vm_readv, REFUSE);
            }
            for collective in
                [Collective::AllToAll, Collective::AllToAllUneven, Collective::AllGather]
            {
                let case = Case::new(collective, comm.size(), 70_000, round as u64);
                check(&comm, &TestDevice::Host, case, round);
            }
        }
    });
    for (size, from) in [(2, 0), (2, 1), (3, 1), (3, 9)] {
        let job = Job::new(size).set("FORBIDDEN_FROM", from).set("ALLRING_SINGLE_COPY", 1);
        assert!(!job.run().concat().contains("WARN"));
    }
}

#[test]
fn a_rank_whose_filter_would_end_it_for_a_pull_makes_none() {
    in_each_rank(|rank, _| {
        if rank == 1 {
            forbid(libc::SYS_process_vm_readv, libc::SECCOMP_RET_KILL_PROCESS);
        }
        let comm = Communicator::from_env().unwrap();
        check(&comm, &TestDevice::Host, Case::new(Collective::AllToAll, 2, 70_000, 1), 0);
    });
    Job::new(2).run();
}

#[test]
fn a_thread_that_may_not_fence_other_cores_can_take_a_communicator_over() {
    with_each_rank(|comm| {
        for _ in 0..20 {
            (0..2000).for_each(|_| comm.barrier().unwrap());
            std::thread::sleep(Duration::from_millis(5));
        }
        std::thread::scope(|threads| {
            threads.spawn(|| {
                forbid(libc::SYS_membarrier, REFUSE);
                check(&comm, &TestDevice::Host, Case::new(Collective::AllReduce, 2, 100, 1), 0);
            });
        });
    });
    Job::new(2).run();
}

/// The receiver is stopped while the root gives up and reuses its buffer, so it wakes to a stale reference.
#[test]
fn a_buffer_that_is_reused_after_a_cancelled_call_is_never_taken_for_its_data() {
    with_each_rank(|comm| {
        let mut data = SharedBuffer::<u32>::zeroed(10_000).unwrap();
        data.fill(1);
        comm.broadcast(&mut data, 0).unwrap();
        if comm.rank() == 1 {
            set_flag("waiting");
            let outcome = comm.broadcast(&mut data, 0);
            return assert_blames(&failure(outcome), ErrorKind::Cancelled, &[0]);
        }
        await_flag("stopped");
        let token = CancelToken::new();
        let call = Call::broadcast(&mut data, 0).cancel_token(&token);
        std::thread::scope(|threads| {
            threads.spawn(|| (std::thread::sleep(Duration::from_millis(100)), token.cancel()));
            failure(comm.run(call));
        });
        data.fill(2);
        set_flag("reused");
        await_flag("ended");
    });
    let mut job = Job::new(2).start();
    job.await_flag("waiting");
    job.signal(1, Signal::STOP);
    let status = format!("/proc/{}/status", job.pid(1));
    eventually("the stop", || {
        fs::read_to_string(&status).unwrap().contains("stopped").then_some(())
    });
    std::thread::sleep(Duration::from_millis(20));
    job.set_flag("stopped");
    job.await_flag("reused");
    job.signal(1, Signal::CONT);
    job.succeed([1]);
    job.set_flag("ended");
    job.succeed([0]);
}

#[test]
fn a_freed_buffer_gives_its_memory_back_though_peers_have_mapped_it() {
    with_each_rank(|comm| {
        let arena_bytes = || {
            let files = fs::read_dir("/proc/self/fd").unwrap().map(|entry| entry.unwrap().path());
            let is_ours = |path: &_| {
                fs::read_link(path).is_ok_and(|to| to.to_string_lossy().contains("memfd:allring"))
            };
            files
                .filter(is_ours)
                .filter_map(|path| Some(fs::metadata(path).ok()?.blocks() * 512))
                .max()
        };
        for round in 1..=40 {
            let mut buffers: Vec<_> =
                (0..3).map(|_| SharedBuffer::<u32>::zeroed(20_000 * round).unwrap()).collect();
            for buffer in &mut buffers {
                assert!(buffer.iter().all(|&value| value == 0));
                buffer.fill(round as u32);
                comm.all_reduce(&mut *buffer, Op::Sum).unwrap();
                assert!(buffer.iter().all(|&value| value == 3 * round as u32));
            }
            assert!(arena_bytes() >= Some(240_000 * round as u64));
        }
        assert_eq!(arena_bytes(), Some(0));
        // Two links, the host's segment, and the two peers' arenas.
        assert_eq!(
            fs::read_to_string("/proc/self/maps").unwrap().matches("memfd:allring").count(),
            5
        );
    });
    Job::new(3).run();
}

#[test]
fn a_forked_child_cannot_change_or_free_a_shared_buffer() {
    in_each_rank(|_, _| {
        let mut buffer = Some(SharedBuffer::<u8>::zeroed(50_000).unwrap());
        let mut status = 0;
        for writes in [true, false] {
            let child = fork(|| match writes {
                true => buffer.as_mut().unwrap().fill(9),
                false => drop((buffer.take(), SharedBuffer::<u8>::zeroed(50_000).unwrap().fill(9))),
            });
            buffer.as_mut().unwrap()[0] = 1;
            // SAFETY: it is our child.
            assert_eq!(unsafe { libc::waitpid(child, &mut status, 0) }, child);
            assert_eq!(status == 0, !writes);
            assert_eq!(
                buffer.as_ref().unwrap().iter().map(|&byte| usize::from(byte)).sum::<usize>(),
                1
            );
        }
    });
    Job::new(1).run();
}

#[test]
fn a_buffer_beyond_the_limit_on_file_size_is_ordinary_memory() {
    with_each_rank(|comm| {
        let limit = Rlimit { current: Some(9 << 20), maximum: Some(9 << 20) };
        setrlimit(Resource::Fsize, limit).unwrap();
        for count in [3_000_000, 100_000] {
            check(&comm, &TestDevice::Shared, Case::new(Collective::AllReduce, 2, count, 1), 0);
        }
    });
    Job::new(2).run();
}

#[test]
fn an_allocation_that_cannot_fit_is_an_error() {
    assert_says(
        failure(SharedBuffer::<f64>::zeroed(1 << 50)),
        &["allocating 9007199254740992 bytes"],
    );
    assert!(SharedBuffer::<f64>::zeroed(0).unwrap().is_empty());
}
