//! `allring doctor`, as a user runs it.

#[path = "../../allring/tests/support/mod.rs"]
mod support;
#[path = "../../transport/tests/test_plugin/mod.rs"]
mod test_plugin;

use std::io::{BufRead, BufReader};
use std::process::{Command, Output, Stdio};

use serde_json::{Value, json};
use support::hosts::{Namespace, Network};

const ALLRING: &str = env!("CARGO_BIN_EXE_allring");

/// A shell line in which `$A` is the command, with no GPU and none of the caller's variables.
fn shell(line: &str) -> Command {
    let mut command = Command::new("timeout");
    command.args(["-k5", "120", "bash", "-c", line]).env_clear();
    command.env("PATH", std::env::var_os("PATH").unwrap()).env("A", ALLRING);
    command.env("CUDA_VISIBLE_DEVICES", "-1").env("NCCL_IB_DISABLE", "1");
    command.stdout(Stdio::piped()).stderr(Stdio::piped());
    command
}

struct DoctorJson(Value);

impl DoctorJson {
    fn of(line: &str) -> Self {
        Self::read(&shell(line).output().unwrap())
    }

    /// Checks what holds for every report.
    fn read(output: &Output) -> Self {
        let text = String::from_utf8_lossy(&output.stdout).replace("[0] ", "");
        let report = Self(serde_json::from_str(&text).unwrap_or_else(|_| panic!("{output:?}")));
        let healthy = report.findings().all(|found| found["level"] != "error");
        assert_eq!((&report.0["version"], &report.0["healthy"]), (&json!(1), &json!(healthy)));
        assert_eq!(output.status.code(), Some(i32::from(!healthy)), "{output:?}");
        assert!(
            report.findings().all(|found| found["level"] == "ok" || found["advice"].is_string())
        );
        report
    }

    fn findings(&self) -> impl Iterator<Item = &Value> {
        self.0["findings"].as_array().unwrap().iter()
    }

    /// The first such finding whose message or advice has `words`.
    #[track_caller]
    fn expect(&self, level: &str, check: &str, words: &str) -> &Value {
        let found = self.findings().find(|found| {
            found["level"] == level && found["check"] == check && found.to_string().contains(words)
        });
        found.unwrap_or_else(|| panic!("no {level} for {check} with {words:?} in {:#}", self.0))
    }
}

#[test]
fn a_host_without_gpu_or_rdma_is_healthy() {
    let report = DoctorJson::of("NCCL_SOCKET_IFNAME=lo $A doctor --json");
    assert_eq!(report.0["healthy"], true, "{:#}", report.0);
    report.expect("ok", "cpu", "core(s) allowed");
    report.expect("ok", "shm", "right result");
    report.expect("ok", "tcp", "right result");
    report.expect("note", "network", "would use lo (127.0.0.1)");
    report.expect("note", "gpu", "no GPU");
    report.expect("note", "rdma", "RDMA");
}

#[test]
fn every_bad_value_is_an_error_and_the_paths_are_still_tried() {
    let bad = [
        "ALLRING_ALGO=rong",
        "ALLRING_TIMEOUT=soon",
        "ALLRING_TRANSPORT=verbs",
        "ALLRING_DEBUG=loud",
        "ALLRING_IB_GID_INDEX=x",
        "NCCL_SOCKET_IFNAME=nonesuch",
        "ALLRING_TRACE=/no/such/folder/trace.json",
        "ALLRING_JOB_KEY=$'\\xff'",
    ];
    let report =
        DoctorJson::of(&format!("{} ALLRING_REPRODUCIBLE=0 $A doctor --json", bad.join(" ")));
    for setting in bad {
        report.expect("error", "variables", setting.split('=').next().unwrap());
    }
    assert_eq!(report.findings().filter(|found| found["level"] == "error").count(), bad.len());
    report.expect("ok", "variables", "ALLRING_REPRODUCIBLE=0");
    report.expect("ok", "shm", "right result");
    DoctorJson::of("RANK=2 WORLD_SIZE=2 $A doctor --json").expect("error", "launcher", "RANK=2");
}

#[test]
fn ignored_values_and_configuration_files_are_pointed_out() {
    let folder = tempfile::tempdir().unwrap();
    let file = folder.path().join("site.conf");
    let lines = "NCCL_SOCKET_IFNAME=lo\nNCCL_MAX_CTAS=0\nALLRING_ALGO=rong\nALLRING_JOB_KEY hunter2\n\
                 ALLRING_TIMEOUT=5 ALLRING_SWITCH_KEY=hunter2\nALLRING_TIMOUT=5\n";
    std::fs::write(&file, lines).unwrap();
    let line = format!("NCCL_CONF_FILE={file:?} NCCL_DEBUG=loud NCCL_IB_SL=99 $A doctor --json");
    let report = DoctorJson::of(&line);
    report.expect("ok", "variables", &format!("NCCL_SOCKET_IFNAME=lo (from {})", file.display()));
    for ignored in ["NCCL_DEBUG=", "NCCL_IB_SL=", "NCCL_MAX_CTAS=", "line 4 of", "ALLRING_TIMOUT"] {
        report.expect("warning", "variables", ignored);
    }
    report.expect("error", "variables", "ALLRING_ALGO=");
    report.expect("ok", "shm", "right result");
    assert!(!report.0.to_string().contains("hunter2"));
    let report = DoctorJson::of("NCCL_CONF_FILE=/no/such.conf $A doctor --json");
    report.expect("warning", "variables", "/no/such.conf cannot be read");
}

#[test]
fn a_fixed_address_beyond_loopback_needs_a_key() {
    // The doctor only reads the address.
    let with = |key| {
        DoctorJson::of(&format!(
            "NCCL_COMM_ID=192.0.2.1:5000 ALLRING_JOB_KEY={key} $A doctor --json"
        ))
    };
    with("").expect("error", "variables", "no secret");
    with("none").expect("warning", "variables", "no secret");
    for report in [with("secret"), DoctorJson::of("NCCL_COMM_ID=127.0.0.1:5000 $A doctor --json")] {
        assert!(!report.0.to_string().contains("no secret"), "{:#}", report.0);
    }
}

#[test]
fn misspellings_and_low_limits_are_warnings() {
    let report = DoctorJson::of("ulimit -n 100 -f 500000; ALLRING_TIMOUT=5 $A doctor --json");
    report.expect("warning", "variables", "Did you mean ALLRING_TIMEOUT?");
    report.expect("warning", "limits", "ulimit -n");
    report.expect("warning", "limits", "ulimit -f");
    assert_eq!(report.0["healthy"], true);
}

#[test]
fn secrets_stay_hidden_names_stay_text_and_no_trace_is_started() {
    let folder = tempfile::tempdir().unwrap();
    let trace = folder.path().join("trace.json");
    for line in ["$A doctor", "$A doctor --json"] {
        let mut command = shell(line);
        command.envs(
            ["ALLRING_JOB_KEY", "ALLRING_SWITCH_KEY", "ALLRING_JOBKEY"]
                .map(|name| (name, "hunter2")),
        );
        command.env("NCCL_HOSTID", "a\x1b[2J\nb").env("ALLRING_TRACE", &trace);
        let Output { status, stdout, stderr } = command.output().unwrap();
        let text = String::from_utf8([stdout, stderr].concat()).unwrap();
        assert!(status.success() && text.contains("ALLRING_JOB_KEY (hidden)"), "{text}");
        assert!(
            !text.contains("hunter2") && !text.contains('\x1b') && text.contains("[2J\\nb"),
            "{text}"
        );
    }
    assert!(!trace.exists());
}

#[test]
fn a_plugin_is_tried_and_cannot_hang_or_crash_the_doctor() {
    let with = |plugin: &str, timeout: u32| {
        let line = format!("ulimit -c 0; $A doctor --json --timeout {timeout}");
        DoctorJson::read(&shell(&line).env("NCCL_NET_PLUGIN", plugin).output().unwrap())
    };
    with(&test_plugin::build("VERSION=12"), 60).expect("ok", "plugin", "right result");
    with("nonesuch", 60).expect("error", "plugin", "libnccl-net-nonesuch.so");

    let folder = tempfile::tempdir().unwrap();
    for (on_load, timeout, words) in [("abort()", 60, "SIGABRT"), ("sleep(100)", 1, "within 1s")] {
        let library = folder.path().join("plugin.so");
        let compile = format!(
            "echo '__attribute__((constructor)) void load(void) {{ {on_load}; }}' |
             cc -shared -fPIC -include stdlib.h -include unistd.h -x c -o {library:?} -"
        );
        assert!(shell(&compile).output().unwrap().status.success());
        with(library.to_str().unwrap(), timeout).expect("error", "plugin", words);
    }
}

#[test]
fn a_nic_that_does_not_reach_the_other_host_is_a_warning() {
    let plugin = test_plugin::build("VERSION=12 DEVICES=3");
    let report = DoctorJson::of(&format!(
        "NCCL_NET_PLUGIN={plugin} PLUGIN_REFUSING=1 $A run -n 2 -- sh -c 'NCCL_HOSTID=$RANK exec $A doctor --json'"
    ));
    report.expect(
        "warning",
        "fallback",
        "links to rank 1 use lo2 to its lo2, since lo1 to lo1 failed",
    );
}

#[test]
fn the_aggregator_is_tried_with_its_key() {
    let mut switch =
        shell("ALLRING_SWITCH_KEY=right exec $A switch --listen 127.0.0.1:0").spawn().unwrap();
    let line = BufReader::new(switch.stdout.take().unwrap()).lines().next().unwrap().unwrap();
    let address = line.strip_prefix("listening on ").unwrap();
    let outputs = ["right", "wrong"].map(|key| {
        shell(&format!("ALLRING_SWITCH={address} ALLRING_SWITCH_KEY={key} $A doctor --json"))
            .output()
    });
    let in_fixed_point = shell(&format!(
        "ALLRING_SWITCH={address} ALLRING_SWITCH_KEY=right ALLRING_ALGO=switch ALLRING_SWITCH_MODE=switchml \
         $A run -n 3 -- $A doctor --json"
    ))
    .output();
    let pid = rustix::process::Pid::from_child(&switch);
    rustix::process::kill_process(pid, rustix::process::Signal::TERM).unwrap();
    switch.wait().unwrap();
    let [right, wrong] = outputs.map(|output| DoctorJson::read(&output.unwrap()));
    right.expect("ok", "switch", "right result");
    wrong.expect("error", "switch", "without the aggregator");
    DoctorJson::read(&in_fixed_point.unwrap()).expect("ok", "collective", "right result");
}

#[test]
fn under_a_launcher_rank_0_reports_for_all_and_links_are_measured() {
    let rank = "[ $RANK = 2 ] && export ALLRING_ALGOO=ring; NCCL_HOSTID=node$((RANK / 2)) exec $A doctor --json";
    let report = DoctorJson::of(&format!("NCCL_SOCKET_IFNAME=lo $A run -n 3 -- bash -c '{rank}'"));
    assert_eq!(report.0["hosts"], json!(["node0", "node0", "node1"]));
    report.expect("ok", "job", "3 rank(s) on 2 host(s)");
    assert_eq!(report.expect("warning", "variables", "ALLRING_ALGOO")["ranks"], json!([2]));
    assert_eq!(report.expect("ok", "shm", "right result")["ranks"], json!([0, 2]));
    let links = report.0["links"].as_array().unwrap();
    let routes: Vec<_> =
        links.iter().map(|link| json!([link["ranks"], link["transport"]])).collect();
    assert_eq!(routes, [json!([[0, 1], "shm"]), json!([[0, 2], "tcp"])]);
    let positive = |link: &Value| {
        ["latency_us", "bandwidth"].iter().all(|&field| link[field].as_f64() > Some(0.0))
    };
    assert!(links.iter().all(positive), "{links:?}");
    report.expect("ok", "collective", "every collective on host memory gave the right result");
    let timed = report.0["collectives"].as_array().unwrap();
    assert_eq!(timed.len(), 8);
    assert!(timed.iter().all(|row| row["bound_us"].as_f64() > Some(0.0)), "{timed:?}");
}

#[test]
fn a_network_that_changes_data_is_an_error_on_every_nic() {
    let plugin = test_plugin::build("VERSION=12 DEVICES=3");
    let report = DoctorJson::of(&format!(
        "NCCL_NET_PLUGIN={plugin} PLUGIN_DAMAGING=1 $A run -n 4 -- \
         sh -c 'NCCL_HOSTID=$((RANK / 2)) exec $A doctor --json'"
    ));
    let damaged = |link: &&Value| link["damaged"] == true;
    let links = report.0["links"].as_array().unwrap().iter().filter(damaged);
    assert_eq!(
        links.map(|link| &link["ranks"]).collect::<Vec<_>>(),
        [&json!([0, 2]), &json!([1, 3])]
    );
    report.expect("error", "links", "the plugin link between them changed the data");
    report.expect("error", "collective", "on host memory gave a wrong result");
}

#[test]
fn the_report_file_has_every_rank_and_no_key_that_a_plugin_prints() {
    let folder = tempfile::tempdir().unwrap();
    let (library, file) = (folder.path().join("plugin.so"), folder.path().join("report.json"));
    let line = format!(
        "echo '__attribute__((constructor)) void load(void) {{
             if (getenv(\"NCCL_SOCKET_IFNAME\")) {{ dprintf(2, \"no hunter2 here\"); _exit(3); }} }}' |
         cc -shared -fPIC -include stdio.h -include stdlib.h -include unistd.h -x c -o {library:?} - &&
         ALLRING_JOB_KEY=hunter2 NCCL_NET_PLUGIN={library:?} $A run -n 2 -- $A doctor --report {file:?}"
    );
    let output = shell(&line).output().unwrap();
    let saved = std::fs::read_to_string(file).unwrap_or_else(|_| panic!("{output:?}"));
    assert!(!format!("{saved}{output:?}").contains("hunter2"), "{saved}");
    let report = DoctorJson(serde_json::from_str(&saved).unwrap());
    report.expect("error", "plugin", "no (hidden) here");
    assert_eq!(report.expect("ok", "cpu", "Linux")["ranks"], json!([0, 1]));
    assert!(String::from_utf8_lossy(&output.stdout).contains("Something is broken"));
}

#[test]
fn a_rank_that_never_comes_is_named() {
    let rank = "[ $RANK = 1 ] || exec $A doctor --json --timeout 1";
    DoctorJson::of(&format!("$A run -n 2 -- bash -c '{rank}'")).expect("error", "job", "rank 1");
}

#[test]
fn a_report_is_left_when_the_launcher_ends_rank_0_and_no_restart_overwrites_it() {
    let folder = tempfile::tempdir().unwrap();
    let file = folder.path().join("report.json");
    let rank = format!(
        "[ $RANK = 0 ] && exec $A doctor --report {file:?}; until [ -s {file:?} ]; do sleep 0.1; done; false"
    );
    assert!(!shell(&format!("$A run -n 2 -- bash -c '{rank}'")).output().unwrap().status.success());
    let again = format!("$A run -n 2 --max-restarts 1 -- $A doctor --report {file:?}");
    let refusal = shell(&again).output().unwrap().stderr;
    assert!(String::from_utf8_lossy(&refusal).contains("leave out --max-restarts"));
    let report = DoctorJson(serde_json::from_slice(&std::fs::read(file).unwrap()).unwrap());
    report.expect("error", "job", "ended before the ranks had met");
    assert_eq!(report.0["healthy"], false);
}

fn limit_rate(host: &Namespace, rate: &str) {
    let mut command =
        shell(&format!("tc qdisc add dev eth0 root tbf rate {rate} burst 32k latency 200ms"));
    host.admit(&mut command);
    let output = command.output().unwrap();
    assert!(output.status.success(), "{output:?}");
}

#[test]
#[ignore = "needs root, ip and tc"]
fn a_host_on_a_slow_link_is_pointed_out() {
    let network = Network::new(4);
    let start = |(rank, host): (usize, &Namespace)| {
        limit_rate(host, if rank == 2 { "10mbit" } else { "200mbit" });
        // Only a sysfs that is mounted in the namespace shows the speed of its interfaces.
        let mut command = shell(&format!(
            "RANK={rank} WORLD_SIZE=4 NCCL_HOSTID=node{rank} NCCL_COMM_ID={}:29500 ALLRING_JOB_KEY=key \
             unshare --mount sh -c 'mount -t sysfs sysfs /sys && exec $A doctor --json'",
            Network::address(0)
        ));
        host.admit(&mut command);
        command.spawn().unwrap()
    };
    let ranks: Vec<_> = network.hosts.iter().enumerate().map(start).collect();
    let outputs: Vec<_> = ranks.into_iter().map(|rank| rank.wait_with_output().unwrap()).collect();
    let report = DoctorJson::read(&outputs[0]);
    assert_eq!(report.expect("warning", "links", "all 3 of its tcp links")["ranks"], json!([2]));
    report.expect("warning", "links", "of a rated 1.25 GB/s");
    assert_eq!(report.0["hosts"][2], "node2");
    report.expect("ok", "network", "would use eth0 (10.77.0.1");
    assert!(outputs[1..].iter().all(|output| output.status.success() && output.stdout.is_empty()));
}
