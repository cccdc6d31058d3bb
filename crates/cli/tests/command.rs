//! The `allring` command, as a user runs it.

use std::io::{BufRead, BufReader};
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

use rustix::process::{Pid, Signal, kill_process};
use serde_json::Value;

const ALLRING: &str = env!("CARGO_BIN_EXE_allring");

/// Returns the exit status, standard output and standard error.
fn allring(variables: &[(&str, &str)], arguments: &[&str]) -> (i32, String, String) {
    let mut command = Command::new("timeout");
    let output = command
        .args(["-k5", "120", ALLRING])
        .args(arguments)
        .envs(variables.iter().copied())
        .output()
        .unwrap();
    let text = |bytes| String::from_utf8_lossy(bytes).into_owned();
    (output.status.code().unwrap(), text(&output.stdout), text(&output.stderr))
}

fn words(line: &str) -> Vec<&str> {
    line.split_whitespace().collect()
}

fn sorted_lines(text: &str) -> Vec<&str> {
    let mut lines: Vec<_> = text.lines().collect();
    lines.sort_unstable();
    lines
}

/// Starts two ranks of `script`, and returns once each has printed its process id.
fn start_ranks(script: &str) -> (Child, Vec<String>) {
    let script = format!("{script}; echo $$; for i in $(seq 600); do sleep 0.1; done");
    let mut command = Command::new(ALLRING);
    let mut launcher = command
        .args(["run", "-n", "2", "sh", "-c", &script])
        .stdout(Stdio::piped())
        .spawn()
        .unwrap();
    let lines = BufReader::new(launcher.stdout.as_mut().unwrap()).lines();
    let pids = lines.take(2).map(|line| line.unwrap()[4..].to_owned()).collect();
    (launcher, pids)
}

#[test]
fn run_labels_each_line_and_passes_arguments_as_they_are() {
    let script = r#"echo "$RANK of $WORLD_SIZE $1"; printf 'no newline' >&2"#;
    let (status, out, err) =
        allring(&[], &["run", "-n", "2", "--", "sh", "-c", script, "sh", "-n $x *"]);
    assert_eq!(status, 0);
    assert_eq!(sorted_lines(&out), ["[0] 0 of 2 -n $x *", "[1] 1 of 2 -n $x *"]);
    assert_eq!(sorted_lines(&err), ["[0] no newline", "[1] no newline"]);
}

#[test]
fn run_exits_with_the_first_failure_and_ends_the_other_ranks() {
    let script = "if [ $RANK = 1 ]; then exit 7; fi; trap '' TERM; sleep 1000";
    let (status, _, err) = allring(&[], &["run", "-n", "3", "sh", "-c", script]);
    assert_eq!((status, err.trim()), (7, "allring: rank 1 exited with status 7"));
    let (status, _, err) = allring(&[], &["run", "-n", "1", "sh", "-c", "kill -KILL $$"]);
    assert_eq!((status, err.trim()), (137, "allring: rank 0 was killed by SIGKILL"));
    let (status, _, err) = allring(&[], &["run", "-n", "2", "no-such-program"]);
    assert!(status == 127 && err.contains("cannot start no-such-program"), "{err}");
}

#[test]
fn run_forwards_signals() {
    for signal in [Signal::TERM, Signal::HUP, Signal::USR1] {
        let (launcher, _) = start_ranks(&format!("trap 'echo caught; exit 0' {}", signal.as_raw()));
        kill_process(Pid::from_child(&launcher), signal).unwrap();
        let output = launcher.wait_with_output().unwrap();
        assert!(output.status.success());
        assert_eq!(
            sorted_lines(&String::from_utf8(output.stdout).unwrap()),
            ["[0] caught", "[1] caught"]
        );
    }
}

#[test]
fn ranks_do_not_outlive_a_killed_launcher() {
    let (mut launcher, pids) = start_ranks("true");
    launcher.kill().unwrap();
    launcher.wait().unwrap();
    let alive = |pid| {
        std::fs::read_to_string(format!("/proc/{pid}/stat"))
            .is_ok_and(|stat| !stat.contains(") Z "))
    };
    let start = Instant::now();
    while pids.iter().any(alive) {
        assert!(start.elapsed() < Duration::from_secs(30));
        std::thread::sleep(Duration::from_millis(10));
    }
}

#[test]
fn bench_prints_the_columns_of_nccl_tests() {
    let (status, out, err) = allring(
        &[],
        &words("bench all-reduce -b 1K -e 16k -f 4 -n 3 -w 1 -d half -o max -c 2 --ranks 3"),
    );
    assert_eq!(status, 0, "{err}");
    let heading = "# size count type redop root time algbw busbw #wrong time algbw busbw #wrong";
    assert!(out.lines().any(|line| words(line) == words(heading)), "{out}");
    let rows: Vec<_> = out.lines().filter(|line| !line.starts_with('#')).map(words).collect();
    let fixed: Vec<_> =
        rows.iter().map(|row| [&row[..5], &[row[8], row[12]]].concat().join(" ")).collect();
    assert_eq!(
        fixed,
        ["1024 512 half max -1 0 0", "4096 2048 half max -1 0 0", "16384 8192 half max -1 0 0"]
    );
    assert!(out.contains("Out of bounds values : 0 OK"));
}

#[test]
fn bench_writes_versioned_json_for_every_collective() {
    let even = "all-reduce broadcast reduce all_gather reduce-scatter gather scatter AllToAll";
    for collective in words(even)
        .into_iter()
        .chain(words("all-gather-uneven reduce-scatter-uneven all-to-all-uneven"))
    {
        let line = format!(
            "bench {collective} -b 3K -e 3K -n 2 -d all -o all -r 1 --ranks 3 --threads --json"
        );
        let (status, out, err) =
            allring(&[("ALLRING_TRANSPORT", "tcp"), ("ALLRING_ALGO", "ring")], &words(&line));
        assert_eq!(status, 0, "{collective}: {err}");
        let report: Value = serde_json::from_str(&out).unwrap();
        assert_eq!((&report["version"], &report["transports"][0]), (&1.into(), &"tcp".into()));
        let rows = report["results"].as_array().unwrap();
        assert!(
            rows.len() >= 14
                && rows.iter().all(|row| row["out_of_place"]["wrong"] == 0 && row["size"] == 3072)
        );
    }
}

#[test]
fn bench_under_a_launcher_is_one_rank_of_the_job() {
    let (status, out, _) = allring(
        &[],
        &["run", "-n", "3", "--", ALLRING, "bench", "all-reduce", "-e", "8", "-n", "1"],
    );
    assert_eq!(status, 0);
    assert!(out.contains("3 rank(s)") && out.lines().all(|line| line.starts_with("[0] ")), "{out}");
}

#[test]
fn bench_refuses_bad_flags_by_name() {
    for (flags, reason) in [
        ("-b 1X", "expected a size"),
        ("-b 2M -e 1M", "above the largest"),
        ("-e 1T", "GiB"),
        ("-f 1", "stepfactor"),
        ("-d quad", "bfloat16"),
        ("-o xor", "xor is not defined for float"),
        ("-r 2", "does not exist"),
        ("--ranks 0", "1 to 4096"),
        ("--graph", "needs --device cuda"),
    ] {
        let (status, out, err) = allring(&[], &words(&format!("bench reduce {flags}")));
        assert!(status != 0 && out.is_empty() && err.contains(reason), "{flags}: {err}");
    }
}

#[test]
fn asking_for_a_gpu_that_is_not_there_is_a_clear_error() {
    let (status, out, err) =
        allring(&[("CUDA_VISIBLE_DEVICES", "-1")], &words("bench all-reduce --device cuda"));
    assert!(
        status == 1 && out.is_empty() && err.lines().count() == 1 && err.contains("CUDA"),
        "{err}"
    );
}

#[test]
fn a_low_limit_on_file_size_means_tcp_and_no_signal() {
    let script = r#"ulimit -f 100; exec "$0" bench all-reduce -b 1M -e 1M -n 1"#;
    let output =
        Command::new("timeout").args(["120", "sh", "-c", script, ALLRING]).output().unwrap();
    assert!(output.status.success(), "{output:?}");
    assert!(String::from_utf8_lossy(&output.stdout).contains("via tcp"), "{output:?}");
}
