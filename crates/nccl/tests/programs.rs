//! Compiles the C programs in tests/c and runs them on host memory. Each has its own time limit.

use std::collections::BTreeSet;
use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use tempfile::TempDir;

const CRATE: &str = env!("CARGO_MANIFEST_DIR");

/// NVIDIA's header includes CUDA's, and needs only this of them.
const CUDA_RUNTIME: &str = "#include <stddef.h>
typedef struct CUstream_st* cudaStream_t;
typedef struct CUevent_st* cudaEvent_t;
";

const VALGRIND: &[&str] = &[
    "valgrind",
    "--quiet",
    "--error-exitcode=9",
    "--fair-sched=yes",
    concat!("--suppressions=", env!("CARGO_MANIFEST_DIR"), "/tests/valgrind.supp"),
    "--leak-check=full",
    "--show-leak-kinds=definite",
    "--errors-for-leak-kinds=definite",
];

fn library() -> PathBuf {
    std::env::current_exe().unwrap().with_file_name("libnccl.so")
}

fn output_of(command: &mut Command) -> String {
    let output = command.output().unwrap_or_else(|error| panic!("{command:?}: {error}"));
    assert!(output.status.success(), "{command:?}: {}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8(output.stdout).unwrap()
}

const PROGRAMS: &[&str] = &["collectives", "inference", "lifecycle", "misuse"];

fn run_programs(programs: &[&str], include: &Path, under: &[&str]) {
    let folder = TempDir::new().unwrap();
    let (folder, binary) = (folder.path(), folder.path().join("program"));
    std::os::unix::fs::symlink(library(), folder.join("libnccl.so.2")).unwrap();
    if !include.starts_with(CRATE) {
        fs::write(folder.join("cuda_runtime.h"), CUDA_RUNTIME).unwrap();
        fs::write(folder.join("cuda_fp16.h"), "").unwrap();
        fs::copy(own_header().join("allring.h"), folder.join("allring.h")).unwrap();
    }
    for program in programs {
        let mut compile = Command::new("cc");
        compile.args([
            "-std=gnu11",
            "-g",
            "-O1",
            "-ffp-contract=off",
            "-pthread",
            "-Wall",
            "-Wextra",
            "-Werror",
        ]);
        compile.arg("-I").arg(include).arg("-I").arg(folder).arg("-o").arg(&binary);
        output_of(compile.arg(format!("{CRATE}/tests/c/{program}.c")).arg(library()));
        let mut run = Command::new("env");
        run.env_clear()
            .env("PATH", std::env::var_os("PATH").unwrap())
            .env("LD_LIBRARY_PATH", folder);
        output_of(
            run.env("NCCL_SOCKET_IFNAME", "lo")
                .env("CUDA_VISIBLE_DEVICES", "")
                .args(under)
                .arg(&binary),
        );
    }
}

fn own_header() -> PathBuf {
    Path::new(CRATE).join("include")
}

#[test]
fn c_programs_work_with_our_header() {
    run_programs(PROGRAMS, &own_header(), &[]);
}

#[test]
#[ignore = "needs Valgrind, and NVIDIA's nccl.h in the folder NCCL_INCLUDE"]
fn c_programs_are_clean_under_valgrind_with_nvidias_header() {
    let include = std::env::var_os("NCCL_INCLUDE").expect("NCCL_INCLUDE");
    run_programs(PROGRAMS, include.as_ref(), VALGRIND);
}

#[test]
fn a_forked_child_makes_its_own_communicator_whatever_other_threads_were_doing() {
    run_programs(&["forking"], &own_header(), &[]);
}

/// It makes too many calls to run under Valgrind in reasonable time.
#[test]
fn the_calls_of_pytorchs_nccl_backend_work() {
    run_programs(&["pytorch"], &own_header(), &[]);
}

fn exports(library: &Path) -> BTreeSet<String> {
    let symbols = output_of(Command::new("nm").args(["-D", "--defined-only"]).arg(library));
    symbols.lines().filter_map(|line| line.rsplit(' ').next()).map(String::from).collect()
}

/// symbols.txt has the functions that NCCL 2.32 exports with a `pnccl` alias.
#[test]
fn the_library_exports_the_api_and_nothing_else() {
    let listed =
        include_str!("symbols.txt").lines().flat_map(|name| [name.into(), format!("p{name}")]);
    let others = [
        "ncclResetDebugInitInternal",
        "allringAllReduceRmsNorm",
        "allringAllReduceNarrow",
        "allringReduceScatterNarrow",
    ];
    assert_eq!(exports(&library()), listed.chain(others.map(String::from)).collect());
    assert!(output_of(Command::new("readelf").arg("-d").arg(library())).contains("[libnccl.so.2]"));
}

/// A function that we lacked would be taken from NVIDIA's library, and be given our handle.
#[test]
#[ignore = "needs the path of NVIDIA's libnccl.so.2 in NCCL_LIBRARY"]
fn the_library_exports_all_that_nvidias_does() {
    let theirs = exports(std::env::var_os("NCCL_LIBRARY").expect("NCCL_LIBRARY").as_ref());
    assert!(theirs.contains("ncclAllReduce"));
    let ours = exports(&library());
    let missing: Vec<_> = theirs.difference(&ours).collect();
    assert!(missing.is_empty(), "{missing:?}");
}
