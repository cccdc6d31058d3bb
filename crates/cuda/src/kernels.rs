//! The kernels' source, and its compiled form for one GPU.

use std::time::Instant;

use allring_base::{InternalError, log};

use crate::cache::Cache;
use crate::nvrtc::{self, Compiler, Release};

macro_rules! files {
    ($($name:literal),*) => { [$(($name, include_str!(concat!("../kernels/", $name)))),*] };
}

const FILES: &[(&str, &str)] = &files!(
    "abi.cuh",
    "block.cuh",
    "chunk_norm.cuh",
    "collective.cu",
    "collective.cuh",
    "direct.cuh",
    "fifo.cuh",
    "fused.cu",
    "ll.cuh",
    "memory.cuh",
    "norm.cu",
    "norm.cuh",
    "numbers.cuh",
    "one_sided.cu",
    "reduce.cuh",
    "schedule.cu",
    "semaphores.cu",
    "simple.cuh",
    "step.cuh",
    "store.cu",
    "transfer.cu",
    "waiting.cuh"
);

const PROGRAM: &str = r#"
#include "semaphores.cu"
#include "collective.cu"
#include "fused.cu"
#include "norm.cu"
#include "one_sided.cu"
#include "schedule.cu"
#include "store.cu"
#include "transfer.cu"
"#;

/// The oldest architecture with the memory model that the kernels rely on.
pub const MIN_ARCHITECTURE: u32 = 70;

fn options() -> Vec<String> {
    vec![
        "--std=c++17".into(),
        "--fmad=false".into(),
        "--device-as-default-execution-space".into(),
        "--generate-line-info".into(),
    ]
}

pub fn compile(compiler: &Compiler, more_options: &[String]) -> Result<Vec<u8>, InternalError> {
    compiler.compile(PROGRAM, FILES, &[&options(), more_options].concat())
}

/// The kernels for `sm_<architecture>`, from the user's cache if they are there, which needs no NVRTC.
pub(crate) fn image(architecture: u32, driver: Release) -> Result<Vec<u8>, InternalError> {
    // Hosts may share a cache, and a driver refuses PTX that only a later one can compile.
    let (options, machine) = (options(), format!("sm_{architecture} for CUDA {driver:?}"));
    let sources = FILES.iter().map(|file| file.1).chain([PROGRAM, &machine]);
    let cache = Cache::for_user(sources.chain(options.iter().map(String::as_str)));
    if let Some(image) = cache.as_ref().and_then(Cache::read) {
        return Ok(image);
    }
    let start = Instant::now();
    let compiler = Compiler::choose(&nvrtc::folders(), driver, architecture)?;
    let image = compile(&compiler, &[])?;
    let (time, (major, minor)) = (start.elapsed(), compiler.release());
    log!(
        Info,
        Init,
        None,
        "compiled the kernels for sm_{architecture} in {time:.1?}, with NVRTC {major}.{minor}"
    );
    if let Some(Err(error)) = cache.map(|cache| cache.write(&image)) {
        log!(Info, Init, None, "cannot cache the kernels: {error}");
    }
    Ok(image)
}
