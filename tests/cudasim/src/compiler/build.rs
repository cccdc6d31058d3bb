//! Compiles a program to a shared library with GCC, once for all processes.

use std::fs::{self, File};
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::path::PathBuf;
use std::process::Command;

use super::source::KernelSource;
use super::translate::translate;
use crate::settings::variable;

const HEADERS: [(&str, &str); 2] = [
    ("intrinsics.h", include_str!("../../include/intrinsics.h")),
    ("ptx.h", include_str!("../../include/ptx.h")),
];

/// `-fsanitize=thread` makes the compiler call a function before each load and store. ThreadSanitizer's
/// library is not linked: `device::intrinsics` defines those functions.
const FLAGS: &str = "-x c++ -include ptx.h -O1 -g1 -w -shared -fPIC -nostdlib -fno-plt -fno-math-errno -fvisibility=hidden \
    -fno-exceptions -fno-strict-aliasing -fwrapv -ffp-contract=off -Werror=stack-usage=1024 \
    -fsanitize=thread --param=tsan-instrument-func-entry-exit=0 --param=tsan-distinguish-volatile=1";

/// GCC's form of an option of NVRTC's, if it needs one.
fn host_option(option: &str) -> Option<String> {
    match option.split_once('=').unwrap_or((option, "")) {
        ("--gpu-architecture", target) => {
            Some(format!("-D__CUDA_ARCH__={}0", target.split_once('_')?.1))
        }
        ("--std", standard) => Some(format!("-std={standard}")),
        ("--fmad", "false")
        | ("--device-as-default-execution-space" | "--generate-line-info", _) => None,
        _ if option.starts_with("-D") => Some(option.into()),
        _ => unimplemented!("NVRTC's option {option}"),
    }
}

/// Returns the library, or `None` once the compiler has printed why there is none.
pub(super) fn build(source: &KernelSource) -> Option<PathBuf> {
    let inputs = (source, HEADERS, include_str!("build.rs"), include_str!("translate.rs"));
    let hash = BuildHasherDefault::<DefaultHasher>::new().hash_one(inputs);
    let cache: PathBuf = variable("CUDA_SIM_CACHE").expect("CUDA_SIM_CACHE must name a folder");
    let folder = cache.join(format!("{hash:016x}"));
    let library = folder.join("kernels.so");
    fs::create_dir_all(&folder).unwrap();
    let lock = File::open(&folder).unwrap();
    lock.lock().unwrap();
    if library.exists() {
        return Some(library);
    }
    let translated = source.files.iter().map(|(name, text)| (&**name, translate(text)));
    for (name, text) in translated.chain(HEADERS.map(|(name, text)| (name, text.into()))) {
        fs::write(folder.join(name), text).unwrap();
    }
    let status = Command::new("g++")
        .current_dir(&folder)
        .args(FLAGS.split(' '))
        .args(source.options.iter().filter_map(|option| host_option(option)))
        .args([&source.files[0].0, "-o", "partial.so"])
        .status()
        .expect("simulated GPUs need g++");
    status
        .success()
        .then(|| fs::rename(folder.join("partial.so"), &library).unwrap())
        .map(|()| library)
}
