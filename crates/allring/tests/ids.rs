//! Ranks join the group that they were meant for and no other, and an id costs nothing once it is useless.

mod support;

use std::time::Duration;

use allring::{Communicator, ErrorKind, UniqueId};
use allring_control::bootstrap::Root;
use allring_control::secret::JobKey;
use allring_control::{BootstrapHandle, BootstrapParams, PortReservation};
use rustix::process::{Resource, Rlimit, Signal, getrlimit, setrlimit};
use support::*;

/// A job whose ranks have `NCCL_COMM_ID`.
fn at_fixed_address(size: usize) -> Job {
    let job = Job::new(size).set("NCCL_SOCKET_IFNAME", "lo").set("ALLRING_TIMEOUT", "60s");
    let address = job.reservation.address();
    job.set("NCCL_COMM_ID", address)
}

fn without_launcher(job: Job) -> Job {
    job.set("FORGET_LAUNCHER", 1)
}

fn in_each_process(body: impl FnOnce(usize)) {
    in_each_rank(|rank, _| {
        if std::env::var_os("FORGET_LAUNCHER").is_some() {
            // SAFETY: no other thread reads the environment yet.
            ["RANK", "WORLD_SIZE"].iter().for_each(|name| unsafe { std::env::remove_var(name) });
        }
        body(rank);
    });
}

/// Passes an id from the process that `makes` it to the others.
fn hand_out(name: &str, makes: bool) -> UniqueId {
    let path = setting::<std::path::PathBuf>("ALLRING_TEST_FOLDER").join(format!("{name}.id"));
    if makes {
        std::fs::write(&path, UniqueId::new().unwrap().to_bytes()).unwrap();
        set_flag(name);
    }
    await_flag(name);
    UniqueId::from_bytes(&std::fs::read(path).unwrap().try_into().unwrap()).unwrap()
}

#[test]
fn groups_whose_ids_are_handed_out_keep_their_members_at_a_fixed_address() {
    in_each_process(|process| {
        let (group, rank) = (process / 2, process % 2);
        let id = hand_out(&format!("group{group}"), rank == setting::<usize>("MAKER"));
        // Rank 0 of one group and rank 1 of the other come first.
        if [1, 2].contains(&process) {
            ["joining0", "joining3"].into_iter().for_each(await_flag);
        }
        let comm = Communicator::new_with(&id, rank, 2, &options().blocking(false)).unwrap();
        std::thread::sleep(Duration::from_millis(400));
        set_flag(&format!("joining{process}"));
        assert_sum(&comm, 10usize.pow(process as u32), [11, 1100][group]);
    });
    for maker in [0, 1] {
        at_fixed_address(4).set("MAKER", maker).run();
        without_launcher(at_fixed_address(4)).set("MAKER", maker).run();
    }
}

#[test]
fn ranks_that_each_make_their_own_id_meet_in_the_order_of_their_calls() {
    in_each_process(|rank| {
        let begin = |_| {
            let id = UniqueId::new().unwrap();
            Communicator::new_with(&id, rank, 3, &options().blocking(false)).unwrap()
        };
        for (round, comm) in [0; 4].map(begin).iter().enumerate() {
            assert_sum(comm, round, 3 * round);
        }
    });
    at_fixed_address(3).run();
    without_launcher(at_fixed_address(3)).run();
}

#[test]
fn subgroups_whose_ranks_each_make_their_own_id_are_refused() {
    in_each_process(|process| {
        let id = UniqueId::new().unwrap();
        let options = options().timeout(Duration::from_secs(2));
        let error = failure(Communicator::new_with(&id, process % 2, 2, &options));
        if process == 3 {
            assert_says(error, &["2 of the job's 4 ranks", "hand"]);
        }
    });
    let mut job = at_fixed_address(4);
    [0, 3].into_iter().for_each(|process| job.start_rank(process));
    job.succeed([0, 3]);
}

#[test]
fn two_jobs_with_one_master_port_stay_apart() {
    with_each_rank(|comm| assert_sum(&comm, setting("JOB"), 2 * setting::<usize>("JOB")));
    for name in ["ALLRING_JOB_KEY", "SLURM_JOB_ID"] {
        let (first, port) = (Job::new(2), PortReservation::new().unwrap());
        let mut jobs = [(first.alongside(2), 1), (first, 100)].map(|(job, number)| {
            let job = job.set("ALLRING_LAUNCH_ADDRESS", "").set("ALLRING_JOB_KEY", "");
            let job = job.set("MASTER_ADDR", "localhost").set("MASTER_PORT", port.address().port());
            job.set("JOB", number).set(name, number).set("ALLRING_TIMEOUT", "30s")
        });
        jobs[0].start_rank(0);
        jobs[1].start_rank(1);
        std::thread::sleep(Duration::from_millis(500));
        jobs[0].start_rank(1);
        jobs[1].start_rank(0);
        jobs.iter_mut().for_each(|job| drop(job.succeed(0..2)));
    }
}

#[test]
fn an_id_is_useless_without_the_key_that_its_maker_had() {
    let with_key = |key| options().job_key(key);
    for (made, brought, reason) in [
        ("key", "", "made with ALLRING_JOB_KEY"),
        ("key", "guess", "another secret"),
        ("", "key", "made without ALLRING_JOB_KEY"),
    ] {
        let id = UniqueId::new_with(&with_key(made)).unwrap();
        assert_says(failure(Communicator::new_with(&id, 0, 1, &with_key(brought))), &[reason]);
        Communicator::new_with(&id, 0, 1, &with_key(made)).unwrap();
    }
}

#[test]
fn an_id_can_be_handed_from_one_launched_job_to_another() {
    in_each_process(|rank| {
        let comm = Communicator::new(&hand_out("id", rank == 0), rank, 2).unwrap();
        assert_sum(&comm, rank, 1);
    });
    let other = PortReservation::new().unwrap().variables(1, 2);
    let job = Job::new(2).set("NCCL_SOCKET_IFNAME", "lo");
    other.into_iter().fold(job, |job, (name, value)| job.set_on(1, name, value)).run();
}

#[test]
fn ids_that_nobody_joins_free_their_threads_and_ports() {
    in_each_rank(|_, _| {
        let count = |what| std::fs::read_dir(format!("/proc/self/{what}")).unwrap().count();
        let (before, brief) = (["task", "fd"].map(count), Duration::from_millis(300));
        let ids = [0; 20].map(|_| UniqueId::new_with(&options().timeout(brief)).unwrap());
        let start = std::time::Instant::now();
        while ["task", "fd"].map(count) != before {
            assert!(start.elapsed() < Duration::from_secs(20));
            std::thread::sleep(brief);
        }
        assert_says(failure(Communicator::new_with(&ids[0], 0, 1, &options())), &["expired"]);
    });
    Job::new(1).run();
}

#[test]
fn time_spent_suspended_does_not_count_against_init() {
    in_each_rank(|rank, _| {
        let comm =
            Communicator::from_env_with(&options().timeout(Duration::from_secs(2)).blocking(false));
        std::thread::sleep(Duration::from_millis(50));
        if rank == 1 {
            set_flag("waiting");
        }
        assert_sum(&comm.unwrap(), rank, 1);
    });
    let (first, port) = (Job::new(2), PortReservation::new().unwrap());
    let through_launcher = first.alongside(2).set("ALLRING_LAUNCH_ADDRESS", "");
    let through_launcher =
        through_launcher.set("MASTER_ADDR", "localhost").set("MASTER_PORT", port.address().port());
    let mut jobs = [first, through_launcher];
    for job in &mut jobs {
        job.start_rank(1);
        job.await_flag("waiting");
        job.signal(1, Signal::STOP);
    }
    std::thread::sleep(Duration::from_millis(2100));
    for job in &mut jobs {
        job.signal(1, Signal::CONT);
        std::thread::sleep(Duration::from_millis(50));
        job.start_rank(0);
        job.succeed(0..2);
    }
}

#[test]
fn init_raises_a_low_soft_limit_on_open_files() {
    in_each_rank(|_, _| {
        setrlimit(Resource::Nofile, Rlimit { current: Some(32), ..getrlimit(Resource::Nofile) })
            .unwrap();
        Communicator::local(16).unwrap();
    });
    Job::new(1).run();
}

#[test]
fn a_child_forked_during_an_init_makes_its_own_communicator() {
    in_each_rank(|_, _| {
        let _waiting = Communicator::from_env_with(&options().blocking(false)).unwrap();
        let child = fork(|| {
            // SAFETY: the child has one thread.
            unsafe {
                std::env::set_var("RANK", "0");
                std::env::set_var("WORLD_SIZE", "1");
            }
            Communicator::from_env_with(&options().timeout(Duration::from_secs(10))).unwrap();
        });
        let mut status = 1;
        // SAFETY: waits for our own child.
        unsafe { libc::waitpid(child, &mut status, 0) };
        assert_eq!(status, 0);
    });
    let port = PortReservation::new().unwrap();
    let job = Job::new(2).set("ALLRING_LAUNCH_ADDRESS", "").set("MASTER_ADDR", "localhost");
    let mut job = job.set("MASTER_PORT", port.address().port()).set("LOCAL_WORLD_SIZE", "");
    job.start_rank(1);
    job.succeed([1]);
}

#[test]
fn a_fixed_address_that_is_taken_is_named() {
    let taken = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    let address = taken.local_addr().unwrap().to_string();
    let options = options().address(&address).timeout(Duration::from_millis(300));
    let id = UniqueId::new_with(&options).unwrap();
    let error = failure(Communicator::new_with(&id, 0, 2, &options));
    assert_eq!(error.kind(), ErrorKind::System);
    assert_says(error, &[&address, "in use"]);
}

#[test]
fn the_rendezvous_holds_one_copy_of_the_peer_infos() {
    const RANKS: usize = 32;
    const PROFILE: usize = 256 << 10;
    in_each_process(|process| {
        let before = peak_memory();
        let root = Root::Id(
            BootstrapHandle::from_bytes(&hand_out("id", process == 0).to_bytes()).unwrap(),
        );
        let join = |rank| {
            let request = BootstrapParams {
                profile: Ok(vec![0; PROFILE]),
                ..BootstrapParams::new(&root, &JobKey::Unset, rank, RANKS, Duration::from_secs(120))
            };
            drop(request.bootstrap().unwrap());
        };
        if process == 1 {
            std::thread::scope(|threads| {
                (0..RANKS).for_each(|rank| drop(threads.spawn(move || join(rank))))
            });
        }
        file_barrier("done");
        assert!(process == 1 || peak_memory() - before < 8 * RANKS * PROFILE);
    });
    Job::new(2).set("NCCL_SOCKET_IFNAME", "lo").run();
}

#[test]
fn processes_that_each_hold_a_whole_communicator_stay_apart_at_a_fixed_address() {
    in_each_process(|process| {
        let id = UniqueId::new().unwrap();
        let begin = |rank| {
            Communicator::new_with(
                &id,
                rank,
                2,
                &options().timeout(Duration::from_secs(5)).blocking(false),
            )
            .unwrap()
        };
        let first = begin(process);
        file_barrier("begun");
        std::thread::sleep(Duration::from_millis(30));
        let second = begin(1 - process);
        let sum = |comm: &Communicator| {
            let mut sum = [10u64.pow(process as u32)];
            let outcome = comm.all_reduce(&mut sum, allring::Op::Sum);
            assert!(outcome.is_err() || sum[0] == [2, 20][process], "{sum:?}");
        };
        std::thread::scope(|threads| (threads.spawn(|| sum(&first)), sum(&second)).1);
    });
    at_fixed_address(2).run();
}
