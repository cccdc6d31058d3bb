//! The progress bar and plots of `allring bench`.

use std::fs::{self, File};
use std::io::Read;
use std::os::fd::FromRawFd;
use std::path::Path;
use std::process::{Command, Output, Stdio};
use std::ptr::{null, null_mut};

use serde_json::{Value, json};

const QUICK: &str = "all-reduce -b 1K -e 16K -f 4 -n 2";

/// As the first release wrote it, which had no `host` or `rewrite`.
const RELEASED: &str = r#"{
  "version": 1, "allring": "0.1.0", "collective": "all-reduce", "ranks": 2, "threads": false,
  "device": "cpu", "graph": false, "transports": ["tcp"],
  "results": [
    {"size": 8, "count": 2, "type": "float", "redop": "sum", "root": null, "algorithm": "one-shot",
     "out_of_place": {"time_us": 9.5, "algbw": 0.00084, "busbw": 0.00084, "wrong": 0}, "in_place": null}
  ]
}"#;

fn bench(folder: &Path, arguments: &str) -> Command {
    let mut command = Command::new("timeout");
    command.args(["-k5", "120", env!("CARGO_BIN_EXE_allring"), "bench"]);
    command.args(arguments.split_whitespace()).current_dir(folder).env("TERM", "xterm");
    command
}

fn succeed(command: &mut Command) -> Output {
    let output = command.output().unwrap();
    assert!(output.status.success(), "{output:?}");
    output
}

/// The least that another tool must write.
fn minimal(points: &[(u64, f64)]) -> Value {
    let row = |&(size, time): &(u64, f64)| json!({"size": size, "out_of_place": {"time_us": time}});
    json!({"version": 1, "results": points.iter().map(row).collect::<Vec<_>>()})
}

fn labels(svg: &str) -> Vec<&str> {
    svg.split(r#"class="label">"#).skip(1).map(|rest| rest.split('<').next().unwrap()).collect()
}

#[test]
fn progress_shows_only_on_a_terminal_and_stays_out_of_json() {
    let (mut master, mut slave) = (0, 0);
    // SAFETY: it writes two new descriptors, which the files then own.
    let (mut screen, terminal) = unsafe {
        assert_eq!(libc::openpty(&mut master, &mut slave, null_mut(), null(), null()), 0);
        (File::from_raw_fd(master), File::from_raw_fd(slave))
    };
    let line = format!("{QUICK} --json");
    let output = succeed(bench(".".as_ref(), &line).stderr(Stdio::from(terminal)));
    serde_json::from_slice::<Value>(&output.stdout).unwrap();
    // Other tests' children may hold the terminal open, so its end cannot be awaited.
    rustix::io::ioctl_fionbio(&screen, true).unwrap();
    let (mut shown, start) = (String::new(), std::time::Instant::now());
    while shown.matches("\x1b[K").count() < 3 {
        assert!(start.elapsed().as_secs() < 30, "{shown:?}");
        let _ = screen.read_to_string(&mut shown);
    }
    for step in ["1/3: 1 KiB of float", "2/3: 4 KiB of float", "3/3: 16 KiB of float"] {
        assert_eq!(shown.matches(step).count(), 1, "{shown:?}");
    }
    assert!(shown.ends_with("\r\x1b[K") && !shown.contains('\n'), "{shown:?}");

    let piped = succeed(&mut bench(".".as_ref(), QUICK));
    assert!(piped.stderr.is_empty() && !piped.stdout.contains(&0x1b), "{piped:?}");
}

#[test]
fn a_run_is_plotted_with_saved_ones_and_labels_show_how_they_differ() {
    let folder = tempfile::tempdir().unwrap();
    let saved = succeed(&mut bench(folder.path(), &format!("{QUICK} --threads --json"))).stdout;
    let host =
        serde_json::from_slice::<Value>(&saved).unwrap()["host"].as_str().unwrap().to_owned();
    fs::write(folder.path().join("saved.json"), saved).unwrap();
    fs::write(folder.path().join("old.json"), RELEASED).unwrap();
    succeed(&mut bench(
        folder.path(),
        &format!("{QUICK} --plot p.svg --overlay saved.json old.json"),
    ));
    let svg = fs::read_to_string(folder.path().join("p.svg")).unwrap();
    assert!(svg.contains("<title>all-reduce, float, sum, 2 ranks</title>"), "{svg}");
    let (own, saved) =
        (format!("this run (shm, on {host})"), format!("saved (threads, shm, on {host})"));
    assert_eq!(labels(&svg), [&own, &saved, "old (tcp)"]);
    assert_eq!(folder.path().read_dir().unwrap().count(), 3);
}

#[test]
fn saved_runs_alone_are_plotted_alike_in_any_encoding() {
    let folder = tempfile::tempdir().unwrap();
    let plot = |bytes: &[u8]| {
        fs::write(folder.path().join("run.json"), bytes).unwrap();
        assert!(
            succeed(&mut bench(folder.path(), "--plot p.svg --overlay run.json")).stdout.is_empty()
        );
        fs::read_to_string(folder.path().join("p.svg")).unwrap()
    };
    let text = format!("{:#}\n", minimal(&[(1024, 100.0), (0, 1.0), (1, 1.0), (32, 10.0)]));
    let svg = plot(text.as_bytes());
    // On logarithmic axes these lie on a straight line, from the panel's lower left to its top.
    assert!(svg.contains(r#"points="76.0,360.0 264.0,220.0 452.0,80.0""#), "{svg}");
    let marked = format!("\u{feff}{}", text.replace('\n', "\r\n"));
    for variant in [
        marked.encode_utf16().flat_map(u16::to_le_bytes).collect(),
        marked.encode_utf16().flat_map(u16::to_be_bytes).collect(),
        marked.into_bytes(),
        text.lines().flat_map(|line| format!("[0] {line}\n").into_bytes()).collect(),
    ] {
        assert_eq!(plot(&variant), svg);
    }
}

#[test]
fn names_stay_text() {
    let (folder, mut run) = (tempfile::tempdir().unwrap(), minimal(&[(8, 1.0)]));
    run["host"] = "</text><script>\u{1b}\u{ffff}".into();
    fs::write(folder.path().join("<a>&.json"), run.to_string()).unwrap();
    succeed(&mut bench(folder.path(), "--plot p.svg --overlay <a>&.json"));
    let svg = fs::read_to_string(folder.path().join("p.svg")).unwrap();
    assert_eq!(labels(&svg), ["&lt;a&gt;&amp;"]);
    assert!(svg.contains("<title>on &lt;/text&gt;&lt;script&gt;\\u{1b}\u{fffd}</title>"), "{svg}");
    assert!(!svg.contains("<script"));
}

#[test]
fn mistakes_show_before_anything_is_timed_and_spare_the_old_plot() {
    let folder = tempfile::tempdir().unwrap();
    let write = |name: &str, text: &str| fs::write(folder.path().join(name), text).unwrap();
    write("p.svg", "precious");
    write("cut.json", &RELEASED[..100]);
    write("future.json", r#"{"version": 2, "results": "elsewhere"}"#);
    write("other.json", r#"{"version": 1, "findings": []}"#);
    write("negative.json", &minimal(&[(8, -1.0)]).to_string());
    write("none.json", &minimal(&[]).to_string());
    File::create(folder.path().join("huge.json")).unwrap().set_len(1 << 32).unwrap();
    for (flags, reason) in [
        ("--plot p.svg --overlay cut.json", "cut.json: it is not the output"),
        ("--plot p.svg --overlay future.json", "version 2"),
        ("--plot p.svg --overlay other.json", "missing field `results`"),
        ("--plot p.svg --overlay negative.json", "result 1 has an impossible"),
        ("--plot p.svg --overlay none.json", "no result"),
        ("--plot p.svg --overlay huge.json", "over 8 MiB"),
        ("--plot p.svg --overlay .", "not a regular file"),
        ("--plot p.svg --overlay \x1b.json", "\\u{1b}.json: No such file"),
        ("--plot p.svg -d all -o all", "takes 24 curves"),
        ("--plot cut.json", "must end in .svg"),
        ("--plot nowhere/p.svg", "folder does not exist"),
        ("--overlay cut.json", "--plot"),
    ] {
        let output = bench(folder.path(), &format!("{QUICK} {flags}")).output().unwrap();
        let complaint = String::from_utf8_lossy(&output.stderr);
        assert!(!output.status.success() && output.stdout.is_empty(), "{flags}: {output:?}");
        assert!(complaint.contains(reason), "{flags}: {complaint}");
    }
    let mut failing = bench(folder.path(), &format!("{QUICK} --plot p.svg"));
    assert!(!failing.env("ALLRING_ALGO", "none").output().unwrap().status.success());
    assert_eq!(fs::read_to_string(folder.path().join("p.svg")).unwrap(), "precious");
    assert_eq!(folder.path().read_dir().unwrap().count(), 7);
}
