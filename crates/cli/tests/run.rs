//! `allring run`, as a user runs it.

use std::fs::{self, File};
use std::io::{BufRead, BufReader, Read};
use std::os::unix::process::CommandExt;
use std::process::{Child, ChildStdout, Command, Stdio};
use std::time::{Duration, Instant};

use rustix::process::{Pid, Signal, kill_process, kill_process_group};

const ALLRING: &str = env!("CARGO_BIN_EXE_allring");

/// Prints the shell's process id, and then idles for a minute.
const IDLE: &str = "echo $$; for i in $(seq 600); do sleep 0.1; done";

/// Starts descendants in the rank's process group, in a group of their own, and in a session of their own with no
/// parent. Each prints its process id.
const DESCENDANTS: &str = r#"idle='echo $$; exec sleep 60'
    sh -c "$idle" & timeout 60 sh -c "$idle" & (setsid env -i sh -c "$idle" &)"#;

/// Runs a shell line in which `$A` is the command. Returns the exit status, standard output and standard error.
fn shell(line: &str) -> (i32, String, String) {
    let mut command = Command::new("timeout");
    command.args(["-k5", "120", "bash", "-o", "pipefail", "-c", line]).env("A", ALLRING);
    let output = command.output().unwrap();
    let text = |bytes| String::from_utf8_lossy(bytes).into_owned();
    (output.status.code().unwrap(), text(&output.stdout), text(&output.stderr))
}

fn sorted_lines(text: &str) -> Vec<&str> {
    let mut lines: Vec<_> = text.lines().collect();
    lines.sort_unstable();
    lines
}

#[track_caller]
fn eventually(mut holds: impl FnMut() -> bool) {
    let start = Instant::now();
    while !holds() {
        assert!(start.elapsed() < Duration::from_secs(30));
        std::thread::sleep(Duration::from_millis(10));
    }
}

/// The fields of /proc/PID/stat from the state on.
fn stat(pid: Pid) -> Option<Vec<String>> {
    let text = fs::read_to_string(format!("/proc/{}/stat", pid.as_raw_pid())).ok()?;
    Some(text.rsplit_once(") ")?.1.split(' ').map(String::from).collect())
}

fn is_alive(pid: &Pid) -> bool {
    stat(*pid).is_some_and(|fields| fields[0] != "Z")
}

/// Dropping it kills the job.
struct LauncherProcess {
    process: Child,
    output: BufReader<ChildStdout>,
}

impl LauncherProcess {
    /// `ignored` is as `nohup` leaves SIGHUP. The others do not depend on how the tests were started.
    fn start(ranks: &str, script: &str, ignored: Option<Signal>) -> Self {
        let mut command = Command::new(ALLRING);
        command.args(["run", "-n", ranks, "sh", "-c", script]).process_group(0);
        let set_signals = move || {
            for signal in [Signal::HUP, Signal::INT, Signal::TSTP, Signal::CHILD] {
                let action = if ignored == Some(signal) { libc::SIG_IGN } else { libc::SIG_DFL };
                // SAFETY: it installs no handler.
                unsafe { libc::signal(signal.as_raw(), action) };
            }
            Ok(())
        };
        // SAFETY: it only makes system calls.
        unsafe { command.pre_exec(set_signals) };
        let mut process = command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
        Self { output: BufReader::new(process.stdout.take().unwrap()), process }
    }

    fn read_pids(&mut self, count: usize) -> Vec<Pid> {
        let lines = self.output.by_ref().lines().take(count);
        lines.map(|line| Pid::from_raw(line.unwrap()[4..].parse().unwrap()).unwrap()).collect()
    }

    /// As a terminal does.
    fn signal(&self, signal: Signal) {
        kill_process_group(Pid::from_child(&self.process), signal).unwrap();
    }

    /// Closes standard input. Returns the exit status, and the rest of the output.
    fn finish(&mut self) -> (Option<i32>, String) {
        drop(self.process.stdin.take());
        let rest = std::io::read_to_string(&mut self.output).unwrap();
        (self.process.wait().unwrap().code(), rest)
    }
}

impl Drop for LauncherProcess {
    fn drop(&mut self) {
        let _ = (self.process.kill(), self.process.wait());
    }
}

#[test]
fn each_line_is_labelled_and_arguments_pass_as_they_are() {
    let script = r#"echo "$RANK of $WORLD_SIZE $1"; echo; printf "no newline" >&2"#;
    let (status, out, err) = shell(&format!("$A run -n 2 -- sh -c '{script}' sh '-n $x *'"));
    assert_eq!(status, 0);
    assert_eq!(sorted_lines(&out), ["[0] ", "[0] 0 of 2 -n $x *", "[1] ", "[1] 1 of 2 -n $x *"]);
    assert_eq!(sorted_lines(&err), ["[0] no newline", "[1] no newline"]);
}

#[test]
fn it_exits_with_the_first_failure_and_ends_the_other_ranks() {
    let script = r#"if [ $RANK = 1 ]; then exit 7; fi; trap "" TERM; sleep 1000"#;
    let (status, _, err) = shell(&format!("$A run -n 3 sh -c '{script}'"));
    assert_eq!((status, err.trim()), (7, "allring: rank 1 exited with status 7"));
    let (status, _, err) = shell("$A run -n 1 sh -c 'kill -KILL $$'");
    assert_eq!((status, err.trim()), (137, "allring: rank 0 was killed by SIGKILL"));
    let (status, _, err) = shell("$A run -n 2 no-such-program");
    assert!(status == 127 && err.contains("cannot start no-such-program"), "{err}");
}

#[test]
fn signals_are_forwarded() {
    for signal in [Signal::TERM, Signal::INT, Signal::HUP, Signal::USR1] {
        let script = format!("trap 'echo caught; exit 0' {}; {IDLE}", signal.as_raw());
        let mut launcher = LauncherProcess::start("2", &script, None);
        launcher.read_pids(2);
        launcher.signal(signal);
        let (status, out) = launcher.finish();
        assert_eq!((status, sorted_lines(&out)), (Some(0), vec!["[0] caught", "[1] caught"]));
    }
}

#[test]
fn a_job_stops_and_continues_and_can_be_killed_while_stopped() {
    let mut launcher = LauncherProcess::start("2", "echo $$; exec sleep 60", None);
    let mut pids = launcher.read_pids(2);
    pids.push(Pid::from_child(&launcher.process));
    for (signal, stopped) in [(Signal::TSTP, true), (Signal::CONT, false), (Signal::TSTP, true)] {
        launcher.signal(signal);
        eventually(|| pids.iter().all(|&pid| (stat(pid).unwrap()[0] == "T") == stopped));
    }
    launcher.signal(Signal::KILL);
    eventually(|| !pids.iter().any(is_alive));
}

#[test]
fn a_signal_that_was_ignored_as_under_nohup_stays_ignored() {
    for signal in [Signal::HUP, Signal::INT, Signal::CHILD] {
        let script = "echo $$; read line; sleep 0.2; echo survived";
        let mut launcher = LauncherProcess::start("1", script, Some(signal));
        kill_process(launcher.read_pids(1)[0], signal).unwrap();
        launcher.signal(signal);
        assert_eq!(launcher.finish(), (Some(0), "[0] survived\n".into()));
    }
}

#[test]
fn no_descendant_outlives_a_launcher_that_is_killed() {
    for signal in [Signal::KILL, Signal::TERM, Signal::ALARM] {
        let mut launcher = LauncherProcess::start("2", &format!("{DESCENDANTS}; {IDLE}"), None);
        let pids = launcher.read_pids(8);
        launcher.signal(signal);
        eventually(|| !pids.iter().any(is_alive));
    }
}

#[test]
fn no_descendant_outlives_the_ranks_parent_or_a_failed_job() {
    for end in ["kill -KILL $PPID", "exit 1"] {
        let mut launcher =
            LauncherProcess::start("1", &format!("{DESCENDANTS}; read line; {end}"), None);
        let pids = launcher.read_pids(3);
        assert_ne!(launcher.finish().0, Some(0));
        assert!(!pids.iter().any(is_alive), "{end}");
    }
}

#[test]
fn a_killed_launcher_leaves_nothing_even_if_nobody_reads_its_output() {
    let mut launcher = LauncherProcess::start("1", "echo $PPID; echo $$; exec yes", None);
    let pids = launcher.read_pids(2);
    eventually(|| stat(pids[1]).unwrap()[0] == "S");
    launcher.signal(Signal::KILL);
    eventually(|| !pids.iter().any(is_alive));
}

#[test]
fn only_a_daemon_outlives_a_job_that_succeeds() {
    let mut launcher =
        LauncherProcess::start("1", &format!("{DESCENDANTS}; read line; true"), None);
    let pids = launcher.read_pids(3);
    assert_eq!(launcher.finish().0, Some(0));
    let left: Vec<_> = pids.into_iter().filter(is_alive).collect();
    let sessions: Vec<_> = left.iter().map(|&pid| stat(pid).unwrap()[3].clone()).collect();
    left.iter().for_each(|&pid| kill_process(pid, Signal::KILL).unwrap());
    assert_eq!(sessions, [left[0].as_raw_pid().to_string()]);
}

#[test]
fn a_filter_on_a_ranks_output_gets_to_finish() {
    let line = r#"$A run -n 1 -- bash -c 'exec > >(sleep 0.3; cat); echo result'"#;
    let (status, output, _) = shell(line);
    assert!(status == 0 && output.contains("result"), "{status}: {output}");
}

#[test]
fn output_that_cannot_be_written_fails_the_command_but_not_the_ranks() {
    let (status, _, err) = shell("$A run -n 2 sh -c 'seq 100000; echo done >&2' >/dev/full");
    assert_eq!((status, err.matches("] done").count()), (1, 2), "{err}");
    assert_eq!(err.matches("standard output: No space left").count(), 1, "{err}");
    assert_eq!(shell("$A run -n 1 sh -c 'echo lost >&2' 2>/dev/full").0, 1);
    assert_eq!(shell("$A run -n 1 sh -c 'echo lost; exit 7' >/dev/full").0, 7);
}

#[test]
fn a_closed_pipe_ends_the_job_quietly_as_it_does_any_command() {
    assert_eq!(shell("$A run -n 1 yes | head -1"), (141, "[0] y\n".into(), String::new()));
    let folder = tempfile::tempdir().unwrap();
    let rank = "until [ -e closed ]; do sleep 0.02; done; echo lost";
    let reader = "{ exec <&-; touch closed; }";
    let line = format!("cd {:?}; $A run -n 1 sh -c '{rank}' | {reader}", folder.path());
    assert_eq!(shell(&line), (141, String::new(), String::new()));
}

#[test]
fn nothing_is_lost_when_the_output_does_not_block() {
    let (reader, writer) = std::io::pipe().unwrap();
    rustix::io::ioctl_fionbio(&writer, true).unwrap();
    let arguments = ["run", "-n", "2", "seq", "20000"];
    let mut launcher = Command::new(ALLRING).args(arguments).stdout(writer).spawn().unwrap();
    std::thread::sleep(Duration::from_millis(300));
    let lines = BufReader::new(reader).lines().count();
    assert_eq!((launcher.wait().unwrap().code(), lines), (Some(0), 40_000));
}

#[test]
fn a_progress_bar_is_shown_at_once_and_keeps_other_lines_whole() {
    let folder = tempfile::tempdir().unwrap();
    let log = folder.path().join("log");
    let script = r#"await() { until grep -q "$1" log; do sleep 0.02; done; }
        if [ $RANK = 0 ]; then
            printf '1/3\r' >&2; await 1/3; printf '\r2/3' >&2; await line; printf ' and\r3/3' >&2; await 3/3
            printf '\r\nend\r\n' >&2
        else await 2/3; echo line; fi"#;
    let mut command = Command::new("timeout");
    command.args(["-k5", "30", ALLRING, "run", "-n", "2", "sh", "-c", script]).current_dir(&folder);
    let file = File::create(&log).unwrap();
    assert!(command.stdout(file.try_clone().unwrap()).stderr(file).status().unwrap().success());
    let expected = "[0] 1/3\r[0] 2/3\n[1] line\n[0] 2/3 and\r[0] 3/3\r\n[0] end\r\n";
    assert_eq!(fs::read_to_string(log).unwrap(), expected);
}

#[test]
fn a_rank_that_fails_is_replaced_while_the_others_keep_running() {
    let folder = tempfile::tempdir().unwrap();
    // Rank 1 fails twice, and leaves a child each time.
    let rank = r#"echo start $ALLRING_REJOIN
        if [ $RANK = 0 ]; then until [ -e done ]; do sleep 0.01; done; exit; fi
        for child in $(cat children 2>/dev/null); do ! kill -0 $child 2>/dev/null || exit 0; done
        if mkdir first 2>/dev/null; then sleep 60 & echo $! >>children; kill -9 $$; fi
        if mkdir second 2>/dev/null; then sleep 60 & echo $! >>children; exit 3; fi
        touch done"#;
    for (limit, status, starts) in [(2, 0, 3), (1, 3, 2)] {
        let own = folder.path().join(limit.to_string());
        let own = own.display();
        let (code, output, errors) = shell(&format!(
            "mkdir {own} && cd {own} && $A run -n 2 --max-restarts {limit} -- sh -c '{rank}'"
        ));
        let count = |line| output.lines().filter(|each| *each == line).count();
        assert_eq!(
            (code, count("[0] start 1"), count("[1] start 1")),
            (status, 1, starts),
            "{errors}"
        );
        assert!(errors.contains(&format!(
            "rank 1 was killed by SIGKILL, and is replaced (restart 1 of {limit})"
        )));
    }
}
