//! Kills ranks at random and replaces them, also while they recover and while they grow. The last process of a job is
//! the newcomer of each grow, and is no rank of the job itself.

use std::fs;
use std::path::PathBuf;
use std::thread::sleep;
use std::time::{Duration, Instant};

use allring::{Communicator, ErrorKind, Op, Options, UniqueId};
use allring_control::BootstrapHandle;
use allring_control::bootstrap::Issued;
use allring_testkit::{Case, CheckedCall, Rng, TestDevice};
use rustix::process::Signal;

use crate::leaks::{self, ResourceUsage};
use crate::support::{Job, length, setting};

/// Only this ends a grow whose newcomer was killed before it joined.
const GROW_TIMEOUT: Duration = Duration::from_millis(300);
const HANG_TIMEOUT: Duration = Duration::from_secs(60);

fn path(name: &str) -> PathBuf {
    setting::<PathBuf>("FOLDER").join(name)
}

/// Every rank draws the same call from `seed`.
fn checked_call(comm: &Communicator, seed: u64) -> allring::Result<()> {
    let (mut rng, device) = (Rng::new(seed), TestDevice::Host);
    let (collective, count) = (rng.pick(&Case::COLLECTIVES), length(&mut rng, 20_000));
    let case = Case::random(collective, comm.size(), count, &mut rng);
    let mut call = CheckedCall::new(case, comm.rank(), &device, 0).unwrap();
    comm.run(call.call())?;
    assert_eq!(call.wrong().unwrap(), 0, "wrong elements in {case:?}");
    println!("checked");
    Ok(())
}

fn use_grown(grown: allring::Result<Communicator>) {
    match grown.and_then(|grown| (0..3).try_for_each(|seed| checked_call(&grown, seed))) {
        Ok(()) => println!("grown"),
        Err(error) => assert_is_a_loss(&error),
    }
}

fn assert_is_a_loss(error: &allring::Error) {
    let kinds = [ErrorKind::PeerLost, ErrorKind::Cancelled, ErrorKind::Timeout];
    assert!(kinds.contains(&error.kind()), "{error}");
    println!("failed: {error}");
}

fn run_newcomer(rank: usize) {
    let options = Options::new().timeout(HANG_TIMEOUT);
    while !path("finish").exists() {
        if fs::rename(path("id"), path("taken")).is_ok() {
            let id = fs::read(path("taken")).unwrap().try_into().unwrap();
            let id = UniqueId::from_bytes(&id).unwrap();
            use_grown(Communicator::new_with(&id, rank, rank + 1, &options));
        }
        sleep(Duration::from_millis(1));
    }
}

struct Member {
    comm: Communicator,
    /// The job's collectives that have succeeded here. A new process knows of none.
    succeeded: Option<u64>,
    ids: Vec<UniqueId>,
}

impl Member {
    fn count(&mut self) -> u64 {
        *self.succeeded.insert(self.succeeded.map_or(1, |count| count + 1))
    }

    /// The ranks' own counts are the oracle for what the recovery found.
    fn check_recovery(&mut self) -> allring::Result<()> {
        let found = self.comm.recovery().cloned();
        let completed = found.as_ref().map_or(0, |found| found.completed);
        let claimed = self.succeeded.replace(completed);
        let is_replaced =
            found.as_ref().is_none_or(|found| found.replaced.contains(&self.comm.rank()));
        assert!(is_replaced || claimed.is_some(), "a new process is taken for a survivor");
        let mut least = [claimed.unwrap_or(u64::MAX)];
        self.comm.all_reduce(&mut least, Op::Min)?;
        self.count();
        assert_eq!(least[0], if found.is_some() { completed } else { u64::MAX });
        Ok(())
    }

    fn grow(&mut self, maker: usize) -> allring::Result<()> {
        let id = (self.comm.rank() == maker).then(|| UniqueId::new().unwrap());
        if let Some(id) = id {
            fs::write(path("new id"), id.to_bytes()).unwrap();
            fs::rename(path("new id"), path("id")).unwrap();
            self.ids.push(id);
        }
        println!("growing");
        use_grown(self.comm.grow_within(id.as_ref(), self.comm.size() + 1, GROW_TIMEOUT));
        self.comm.check()
    }

    fn work(&mut self) -> allring::Result<()> {
        self.check_recovery()?;
        loop {
            let mut told = ["finish", "grow"].map(|name| u8::from(path(name).exists()));
            self.comm.all_reduce(&mut told, Op::Max)?;
            let number = self.count();
            match told {
                [1, _] => return Ok(()),
                [_, 1] => self.grow(number as usize % self.comm.size())?,
                _ => checked_call(&self.comm, number).map(|()| _ = self.count())?,
            }
            println!("running");
        }
    }
}

pub(crate) fn run_rank(rank: usize, members: usize) {
    let before = ResourceUsage::now();
    if rank == members {
        run_newcomer(rank);
    } else {
        let options = Options::new().timeout(Duration::MAX);
        let comm = Communicator::from_env_with(&options).unwrap();
        let mut member = Member { comm, succeeded: None, ids: Vec::new() };
        while let Err(error) = member.work() {
            assert_is_a_loss(&error);
            println!("recovering");
            member.comm = member.comm.recover().unwrap();
        }
        // The rendezvous of a grow that failed would wait a minute for latecomers.
        for id in member.ids {
            Issued::find(&BootstrapHandle::from_bytes(&id.to_bytes()).unwrap())
                .inspect(Issued::withdraw);
        }
    }
    before.assert_restored();
}

#[derive(Debug, Default)]
pub(crate) struct Totals {
    pub kills: usize,
    kills_in_a_grow: usize,
    kills_in_a_recovery: usize,
    recoveries: usize,
    grows: usize,
    results_checked: usize,
}

/// Waits until `rank` has printed `line` a few more times.
fn await_lines(job: &Job, rank: usize, line: &str, count: usize) {
    let (start, seen) = (Instant::now(), job.output(rank).len());
    loop {
        let output = job.output(rank);
        assert!(!output.contains("panicked"), "rank {rank} panicked");
        if output[seen..].lines().filter(|each| *each == line).count() >= count {
            return;
        }
        assert!(start.elapsed() < HANG_TIMEOUT, "rank {rank} hung before {line}");
        sleep(Duration::from_micros(200));
    }
}

pub(crate) fn run_job(mut rng: Rng, kills: usize, totals: &mut Totals) {
    let (members, each, scratch) =
        (2 + rng.below(4), rng.pick(&[1, 2, 9]), tempfile::tempdir().unwrap());
    let job = Job::new(members + 1).set("WORLD_SIZE", members).set("LOCAL_WORLD_SIZE", members);
    let folder = job.path("");
    let mut job = (0..=members)
        .fold(job, |job, rank| job.set_on(rank, "NCCL_HOSTID", rank / each))
        .set_on(members, "WORLD_SIZE", members + 1)
        .set_on(members, "LOCAL_WORLD_SIZE", members + 1)
        .set("MEMBERS", members)
        .set("FOLDER", folder.display())
        .set("TMPDIR", scratch.path().display())
        .set("NCCL_SOCKET_IFNAME", "lo")
        .set("ALLRING_ENCRYPT", rng.below(3) == 0)
        .set("ALLRING_PEER_TIMEOUT", 2)
        .set("ALLRING_REJOIN", 1)
        .start();
    let (mut sockets, end) = (std::collections::BTreeSet::new(), totals.kills + kills);
    while totals.kills < end {
        let grows = rng.below(3) == 0;
        if grows {
            job.set_flag("grow");
            await_lines(&job, 0, "growing", 1 + rng.below(2));
        }
        // The delay is about as long as a recovery, so the later kills of a burst often fall in one.
        for _ in 0..(1 + rng.below(3)).min(end - totals.kills) {
            let (victim, max_delay) =
                (rng.below(members + usize::from(grows)), 250 << rng.below(7));
            sleep(Duration::from_micros(rng.below(max_delay) as u64));
            let is_at =
                |line| (0..members).any(|rank| job.output(rank).lines().last() == Some(line));
            totals.kills_in_a_grow += usize::from(is_at("growing"));
            totals.kills_in_a_recovery += usize::from(is_at("recovering"));
            totals.kills += 1;
            job.signal(victim, Signal::KILL);
            job.restart_rank(victim);
        }
        let _ = fs::remove_file(job.path("grow"));
        (0..members).for_each(|rank| await_lines(&job, rank, "running", 3));
        (0..=members).for_each(|rank| sockets.extend(leaks::sockets_of(job.pid(rank))));
    }
    job.set_flag("finish");
    for rank in 0..=members {
        assert!(job.wait(rank).success() && !job.output(rank).contains("panicked"), "rank {rank}");
    }
    leaks::assert_nothing_is_left(&sockets, scratch.path());
    let count = |rank, line| job.output(rank).lines().filter(|each| *each == line).count();
    totals.recoveries += (0..members).map(|rank| count(rank, "recovering")).max().unwrap();
    totals.grows += count(members, "grown");
    totals.results_checked += (0..=members).map(|rank| count(rank, "checked")).sum::<usize>();
}
