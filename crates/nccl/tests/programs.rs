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

fn run_programs(include: &Path, under: &[&str]) {
    let folder = TempDir::new().unwrap();
    let (folder, binary) = (folder.path(), folder.path().join("program"));
    std::os::unix::fs::symlink(library(), folder.join("libnccl.so.2")).unwrap();
    if !include.starts_with(CRATE) {
        fs::write(folder.join("cuda_runtime.h"), CUDA_RUNTIME).unwrap();
        fs::write(folder.join("cuda_fp16.h"), "").unwrap();
    }
    for program in ["collectives", "lifecycle", "misuse"] {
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
    run_programs(&own_header(), &[]);
}

#[test]
#[ignore = "needs Valgrind"]
fn c_programs_are_clean_under_valgrind_with_our_header() {
    run_programs(&own_header(), VALGRIND);
}

#[test]
#[ignore = "needs Valgrind, and NVIDIA's nccl.h in the folder NCCL_INCLUDE"]
fn c_programs_are_clean_under_valgrind_with_nvidias_header() {
    run_programs(std::env::var_os("NCCL_INCLUDE").expect("NCCL_INCLUDE").as_ref(), VALGRIND);
}

/// symbols.txt has the functions of NCCL 2.32's header, and the others that its clients import.
#[test]
fn the_library_exports_the_api_and_nothing_else() {
    let listed =
        include_str!("symbols.txt").lines().flat_map(|name| [name.into(), format!("p{name}")]);
    let symbols = output_of(Command::new("nm").args(["-D", "--defined-only"]).arg(library()));
    let exported = symbols.lines().filter_map(|line| line.rsplit(' ').next()).map(String::from);
    assert_eq!(exported.collect::<BTreeSet<_>>(), listed.collect());
    assert!(output_of(Command::new("readelf").arg("-d").arg(library())).contains("[libnccl.so.2]"));
}
