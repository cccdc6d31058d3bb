//! Runs a test's ranks as real processes. Each is this test program again, told to run one test, which
//! starts with [`in_each_rank`].
#![allow(dead_code, reason = "each test program uses its own part")]

pub(crate) mod hosts;
pub(crate) mod resets;

use std::fs::{self, File};
use std::path::PathBuf;
use std::process::{Child, Command, ExitStatus, Stdio};
use std::rc::Rc;
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use allring::{Communicator, Error, Options};
use allring_control::PortReservation;
use allring_testkit::{Case, CheckedCall, Collective, Rng, TestDevice};
use rustix::process::{Pid, Signal, WaitId, WaitIdOptions, kill_process, waitid};
use tempfile::TempDir;

const FOLDER: &str = "ALLRING_TEST_FOLDER";
const LIMIT: Duration = Duration::from_secs(240);

pub(crate) const TRANSPORTS: [&str; 2] = ["shm", "tcp"];

/// In a rank's process, runs `body` and exits. In the test's own process, does nothing.
pub(crate) fn in_each_rank(body: impl FnOnce(usize, usize)) {
    if std::env::var_os(FOLDER).is_some() {
        body(setting("RANK"), setting("WORLD_SIZE"));
        std::process::exit(0);
    }
}

/// As [`in_each_rank`], with the job's communicator.
pub(crate) fn with_each_rank(body: impl FnOnce(Communicator)) {
    in_each_rank(|_, _| body(Communicator::from_env().unwrap()));
}

/// A value that the test gave its ranks.
pub(crate) fn setting<T: std::str::FromStr>(name: &str) -> T {
    std::env::var(name)
        .ok()
        .and_then(|text| text.parse().ok())
        .unwrap_or_else(|| panic!("no {name}"))
}

/// Polls until `check` gives a value.
pub(crate) fn eventually<T>(what: &str, mut check: impl FnMut() -> Option<T>) -> T {
    let start = Instant::now();
    loop {
        if let Some(value) = check() {
            return value;
        }
        assert!(start.elapsed() < LIMIT, "timed out waiting for {what}");
        std::thread::sleep(Duration::from_millis(1));
    }
}

/// Creates a flag file that the test and the other ranks can wait for.
pub(crate) fn set_flag(flag: &str) {
    fs::write(setting::<PathBuf>(FOLDER).join(flag), "").unwrap();
}

pub(crate) fn await_flag(flag: &str) {
    eventually(flag, || setting::<PathBuf>(FOLDER).join(flag).exists().then_some(()));
}

/// An id that rank `maker` makes, and passes to the others in a file.
pub(crate) fn shared_id(maker: usize) -> allring::UniqueId {
    let path = setting::<PathBuf>(FOLDER).join("id.bin");
    if setting::<usize>("RANK") == maker {
        fs::write(&path, allring::UniqueId::new_with(&options()).unwrap().to_bytes()).unwrap();
        set_flag("id");
    }
    await_flag("id");
    allring::UniqueId::from_bytes(&fs::read(path).unwrap().try_into().unwrap()).unwrap()
}

/// Waits until every rank has come here, without using a communicator.
pub(crate) fn file_barrier(name: &str) {
    file_barrier_as(setting("RANK"), setting("WORLD_SIZE"), name);
}

/// The same for a communicator's ranks, which may be threads. It works after a failure.
pub(crate) fn file_barrier_of(comm: &Communicator, name: &str) {
    file_barrier_as(comm.rank(), comm.size(), name);
}

fn file_barrier_as(rank: usize, size: usize, name: &str) {
    set_flag(&format!("{name}-{rank}"));
    (0..size).for_each(|rank| await_flag(&format!("{name}-{rank}")));
}

/// As [`with_each_rank`], for a job whose deadline is too short to cover the start of its processes.
pub(crate) fn with_each_started_rank(body: impl FnOnce(Communicator)) {
    in_each_rank(|_, _| {
        file_barrier("started");
        body(Communicator::from_env().unwrap())
    });
}

/// Prints the error too, for whoever reads the rank's output.
#[track_caller]
pub(crate) fn failure<T: std::fmt::Debug>(result: allring::Result<T>) -> Error {
    result.inspect_err(|error| println!("{error:?}")).unwrap_err()
}

/// Fails the test unless all ranks' numbers add up to `expected`.
#[track_caller]
pub(crate) fn assert_sum(comm: &Communicator, own: usize, expected: usize) {
    let mut sum = [own as u64];
    comm.all_reduce(&mut sum, allring::Op::Sum).unwrap();
    assert_eq!(sum, [expected as u64]);
}

pub(crate) fn signal_self(signal: Signal) {
    // SAFETY: only sends a signal. Unlike `kill`, it takes effect before it returns.
    assert_eq!(unsafe { libc::raise(signal.as_raw()) }, 0);
}

/// Ranks wait by spinning, so jobs that overlapped on a small machine would slow each other badly.
fn lock_cpus() -> MutexGuard<'static, ()> {
    static CPUS: Mutex<()> = Mutex::new(());
    CPUS.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Dropping it kills its processes.
pub(crate) struct Job {
    size: usize,
    variables: Vec<(Option<usize>, String, String)>,
    pub reservation: PortReservation,
    folder: TempDir,
    ranks: Vec<(usize, Child)>,
    /// Each rank's network namespace, if it has its own.
    hosts: Vec<hosts::Namespace>,
    _cpus: Rc<MutexGuard<'static, ()>>,
}

impl Job {
    pub(crate) fn new(size: usize) -> Self {
        Self::with_lock(size, Rc::new(lock_cpus()))
    }

    /// Another job, which may run while this one does. It suits jobs that mostly sleep.
    pub(crate) fn alongside(&self, size: usize) -> Self {
        Self::with_lock(size, Rc::clone(&self._cpus))
    }

    fn with_lock(size: usize, _cpus: Rc<MutexGuard<'static, ()>>) -> Self {
        let (reservation, folder) = (PortReservation::new().unwrap(), TempDir::new().unwrap());
        let (variables, ranks, hosts) = Default::default();
        Self { size, variables, reservation, folder, ranks, hosts, _cpus }
    }

    /// A job for each transport, which may run at once.
    pub(crate) fn over_each(size: usize) -> [Self; 2] {
        let first = Self::new(size);
        TRANSPORTS.map(|transport| first.alongside(size).set("ALLRING_TRANSPORT", transport))
    }

    pub(crate) fn over(size: usize, transport: &str) -> Self {
        Self::new(size).set("ALLRING_TRANSPORT", transport)
    }

    pub(crate) fn set(mut self, name: &str, value: impl ToString) -> Self {
        self.variables.push((None, name.into(), value.to_string()));
        self
    }

    pub(crate) fn set_on(mut self, rank: usize, name: &str, value: impl ToString) -> Self {
        self.variables.push((Some(rank), name.into(), value.to_string()));
        self
    }

    pub(crate) fn start_rank(&mut self, rank: usize) {
        let log = File::options()
            .create(true)
            .append(true)
            .open(self.path(&format!("rank-{rank}.log")))
            .unwrap();
        let mut command = Command::new(std::env::current_exe().unwrap());
        command.args([
            std::thread::current().name().unwrap(),
            "--exact",
            "--nocapture",
            "--include-ignored",
        ]);
        for (name, _) in std::env::vars()
            .filter(|(name, _)| name.starts_with("NCCL_") || name.starts_with("ALLRING_"))
        {
            command.env_remove(name);
        }
        command.envs(self.reservation.variables(rank, self.size)).env(FOLDER, self.folder.path());
        let own =
            self.variables.iter().filter(|variable| variable.0.is_none_or(|only| only == rank));
        command.envs(own.map(|(_, name, value)| (name, value)));
        self.hosts.get(rank).inspect(|host| host.admit(&mut command));
        command.stdin(Stdio::null()).stdout(log.try_clone().unwrap()).stderr(log);
        self.ranks.push((rank, command.spawn().unwrap()));
    }

    /// Waits for the rank's process to end, and starts another, which adds to its output.
    pub(crate) fn restart_rank(&mut self, rank: usize) {
        self.wait(rank);
        self.ranks.retain(|started| started.0 != rank);
        self.start_rank(rank);
    }

    pub(crate) fn start(mut self) -> Self {
        (0..self.size).for_each(|rank| self.start_rank(rank));
        self
    }

    /// Runs every rank, which must succeed, and returns their outputs.
    pub(crate) fn run(self) -> Vec<String> {
        let size = self.size;
        self.start().succeed(0..size)
    }

    pub(crate) fn path(&self, name: &str) -> PathBuf {
        self.folder.path().join(name)
    }

    pub(crate) fn output(&self, rank: usize) -> String {
        fs::read_to_string(self.path(&format!("rank-{rank}.log"))).unwrap()
    }

    pub(crate) fn await_flag(&self, flag: &str) {
        let is_running = |(_, child): &(usize, Child)| {
            let options = WaitIdOptions::EXITED | WaitIdOptions::NOHANG | WaitIdOptions::NOWAIT;
            matches!(waitid(WaitId::Pid(Pid::from_child(child)), options), Ok(None))
        };
        eventually(flag, || {
            let (any_running, is_set) =
                (self.ranks.iter().any(is_running), self.path(flag).exists());
            assert!(any_running || is_set, "every rank has ended without setting {flag}");
            is_set.then_some(())
        });
    }

    pub(crate) fn set_flag(&self, flag: &str) {
        fs::write(self.path(flag), "").unwrap();
    }

    fn child(&mut self, rank: usize) -> &mut Child {
        &mut self.ranks.iter_mut().find(|started| started.0 == rank).unwrap().1
    }

    pub(crate) fn pid(&mut self, rank: usize) -> u32 {
        self.child(rank).id()
    }

    pub(crate) fn signal(&mut self, rank: usize, signal: Signal) {
        kill_process(Pid::from_child(self.child(rank)), signal).unwrap();
    }

    pub(crate) fn wait(&mut self, rank: usize) -> ExitStatus {
        eventually("a rank to exit", || self.child(rank).try_wait().unwrap())
    }

    /// Waits for these ranks, which must succeed, and returns their outputs.
    pub(crate) fn succeed(&mut self, ranks: impl IntoIterator<Item = usize>) -> Vec<String> {
        let finish = |rank| {
            let status = self.wait(rank);
            assert!(status.success(), "rank {rank} ended with {status}");
            let output = self.output(rank);
            assert!(output.contains("running 1 test"), "rank {rank} ran nothing");
            println!("--- rank {rank}\n{}", without_repeats(&output));
            output
        };
        ranks.into_iter().map(finish).collect()
    }
}

impl Drop for Job {
    fn drop(&mut self) {
        for (_, child) in &mut self.ranks {
            let _ = child.kill();
            let _ = child.wait();
        }
        if std::thread::panicking() {
            eprintln!("{} ranks with {:?}", self.size, self.variables);
            let mut outputs: Vec<_> =
                self.ranks.iter().map(|&(rank, _)| (rank, self.output(rank))).collect();
            // A log that is cut short keeps its end, so the likeliest cause goes last.
            outputs.sort_by_key(|(_, output)| output.contains("panicked"));
            for (rank, output) in outputs {
                eprintln!("--- rank {rank}\n{}", without_repeats(&output));
            }
        }
    }
}

fn without_repeats(output: &str) -> String {
    let lines: Vec<_> = output.lines().collect();
    let shorten = |run: &[&str]| match run {
        [line, _, ..] if !line.is_empty() => format!("{line} ({} times)\n", run.len()),
        _ => format!("{}\n", run[0]),
    };
    lines.chunk_by(|one, next| one == next).map(shorten).collect()
}

/// Options whose deadline gives a test of threads its time limit.
pub(crate) fn options() -> Options {
    Options::new().timeout(LIMIT).interfaces("lo")
}

/// Runs `body` on a thread for each of `options`, and returns the results in rank order.
pub(crate) fn on_threads<T: Send>(
    options: &[Options],
    body: impl Fn(Communicator) -> T + Sync,
) -> Vec<T> {
    let _cpus = std::env::var_os(FOLDER).is_none().then(lock_cpus);
    let ranks = Communicator::local_with(options).unwrap();
    std::thread::scope(|scope| {
        let threads: Vec<_> = ranks.into_iter().map(|comm| scope.spawn(|| body(comm))).collect();
        threads.into_iter().map(|thread| thread.join().unwrap()).collect()
    })
}

/// Runs a case on buffers that start `shift` bytes past an aligned address, and checks it.
#[track_caller]
pub(crate) fn check(comm: &Communicator, device: &TestDevice, case: Case, shift: usize) {
    CheckedCall::new(case, comm.rank(), device, shift).unwrap().run(comm).unwrap();
}

/// A length below `max`, likelier small than large.
pub(crate) fn length(rng: &mut Rng, max: usize) -> usize {
    let bits = rng.below(max.ilog2() as usize + 2);
    rng.below((1 << bits).min(max))
}

/// Delays a rank now and then, by up to a few milliseconds.
pub(crate) fn random_delay(rng: &mut Rng) {
    match rng.below(2000) {
        0 => std::thread::sleep(Duration::from_micros(rng.below(3000) as u64)),
        1..100 => std::thread::yield_now(),
        100..400 => (0..rng.below(200)).for_each(|_| std::hint::spin_loop()),
        _ => {}
    }
}

/// Call `number` of a long run: an order-sensitive sum on its own data, mostly small, sometimes of
/// several messages.
pub(crate) fn back_to_back_case(number: u64, ranks: usize) -> Case {
    let mut rng = Rng::new(Rng::at(0, number));
    let max = if rng.below(100) == 0 { 200_000 } else { 1500 };
    let case = Case::new(Collective::AllReduce, ranks, length(&mut rng, max), rng.bits());
    Case { in_place: rng.below(2) == 0, ..case }
}

#[track_caller]
pub(crate) fn assert_blames(error: &Error, kind: allring::ErrorKind, peers: &[usize]) {
    assert_eq!((error.kind(), error.peers()), (kind, peers), "{error}");
}

#[track_caller]
pub(crate) fn assert_says(text: impl ToString, parts: &[&str]) {
    let text = text.to_string();
    parts.iter().for_each(|part| assert!(text.contains(part), "{part:?} is not in: {text}"));
}

/// The most bytes that this process has had resident, shared ones included.
pub(crate) fn peak_memory() -> usize {
    let status = fs::read_to_string("/proc/self/status").unwrap();
    let line = status.lines().find(|line| line.starts_with("VmHWM")).unwrap();
    line.split_whitespace().nth(1).unwrap().parse::<usize>().unwrap() << 10
}

/// Runs `body` in a child, which then exits as a program does.
pub(crate) fn fork(body: impl FnOnce()) -> libc::pid_t {
    // SAFETY: the child's only thread takes no lock that the parent's other threads hold.
    let child = unsafe { libc::fork() };
    if child == 0 {
        let passed = std::panic::catch_unwind(std::panic::AssertUnwindSafe(body)).is_ok();
        std::process::exit(i32::from(!passed));
    }
    assert!(child > 0);
    child
}
