//! The choice of NVRTC, and the kernels on every architecture. These need no GPU, but NVRTC 12.0, 12.9 and
//! 13.0 from PyPI, which .ci/run installs.

use std::path::PathBuf;
use std::process::Command;
use std::sync::Mutex;

use allring_cuda::kernels::compile;
use allring_cuda::nvrtc::CompileTarget::{Cubin, Ptx};
use allring_cuda::nvrtc::{Compiler, Release, folders};

const V12_0: Release = (12, 0);
const V12_9: Release = (12, 9);
const V13_0: Release = (13, 0);

/// The folders of `releases`, among those that the library searches, as if no other were installed.
fn only(releases: &[Release]) -> Vec<PathBuf> {
    let find = |&release: &Release| {
        let has_it = |folder: &PathBuf| {
            let found = Compiler::choose(std::slice::from_ref(folder), release, 90);
            folder.is_absolute() && found.is_ok_and(|found| found.release() == release)
        };
        folders().into_iter().find(has_it).unwrap_or_else(|| panic!("NVRTC {release:?} is missing"))
    };
    releases.iter().map(find).collect()
}

fn quickly() -> String {
    "--Ofast-compile=max".into()
}

/// The architecture in a cubin's ELF header. Version 8 of NVIDIA's ABI moved it up a byte in `e_flags`.
fn architecture_of(cubin: &[u8]) -> u32 {
    assert!(cubin.starts_with(b"\x7fELF"));
    cubin[if cubin[8] >= 8 { 49 } else { 48 }].into()
}

#[test]
#[ignore = "needs NVRTC 12.0, 12.9 and 13.0"]
fn kernels_compile_for_every_architecture() {
    // Optimising takes twenty seconds, so it is for one architecture of each generation. An architecture that both 12
    // and 13 know gets only one of them.
    const OPTIMISED: [u32; 5] = [70, 80, 90, 100, 120];
    let architectures: [(_, &[u32]); 3] = [
        (V12_0, &[70, 80]),
        (V12_9, &[72, 87, 89, 101, 103, 120]),
        (V13_0, &[75, 86, 88, 90, 100, 110, 121]),
    ];
    let all = architectures.iter().flat_map(|(release, list)| list.iter().map(|&a| (*release, a)));
    let queue = Mutex::new(all);
    let next = || queue.lock().unwrap().next();
    let work = || {
        while let Some((release, architecture)) = next() {
            let compiler = Compiler::choose(&only(&[release]), release, architecture).unwrap();
            let options = Vec::from_iter((!OPTIMISED.contains(&architecture)).then(quickly));
            let cubin = compile(&compiler, &options)
                .unwrap_or_else(|error| panic!("sm_{architecture}, NVRTC {release:?}: {error}"));
            assert_eq!(architecture_of(&cubin), architecture, "NVRTC {release:?}");
        }
    };
    std::thread::scope(|scope| {
        for _ in 0..std::thread::available_parallelism().unwrap().get() {
            scope.spawn(work);
        }
    });
}

#[test]
#[ignore = "needs NVRTC 12.0, 12.9 and 13.0"]
fn the_choice_suits_the_driver_and_the_gpu() {
    for (installed, driver, gpu, chosen) in [
        (&[V12_9, V13_0][..], (13, 0), 90, (V13_0, Cubin(90))),
        // The driver is too old for 13, and then the GPU is.
        (&[V13_0, V12_9], (12, 9), 90, (V12_9, Cubin(90))),
        (&[V13_0, V12_9], (13, 0), 70, (V12_9, Cubin(70))),
        // A cubin may come from a later minor release than the driver's.
        (&[V12_9, V12_0], (12, 2), 80, (V12_9, Cubin(80))),
        (&[V12_0, V12_9], (12, 9), 80, (V12_0, Cubin(80))),
        // A cubin is better than PTX, wherever it is found.
        (&[V12_0, V12_9], (12, 9), 120, (V12_9, Cubin(120))),
        (&[V12_0], (12, 8), 120, (V12_0, Ptx(90))),
        (&[V12_9], (13, 0), 110, (V12_9, Ptx(100))),
        (&[V12_9, V13_0], (14, 0), 130, (V13_0, Ptx(120))),
        // PTX may not come from a later minor release.
        (&[V12_9, V12_0], (12, 8), 130, (V12_0, Ptx(90))),
    ] {
        let compiler = Compiler::choose(&only(installed), driver, gpu).unwrap();
        let found = (compiler.release(), compiler.target);
        assert_eq!(found, chosen, "{installed:?} with driver {driver:?} and sm_{gpu}");
    }
}

#[test]
#[ignore = "needs NVRTC 12.0, 12.9 and 13.0"]
fn if_none_suits_the_error_says_why_and_what_to_install() {
    const FOR_12: &str = "`pip install nvidia-cuda-nvrtc-cu12`";
    for (installed, driver, gpu, reason, advice) in [
        (&[][..], (12, 4), 90, "CUDA 12.4 driver, but none was found", FOR_12),
        (&[], (13, 2), 90, "none was found", "`pip install 'nvidia-cuda-nvrtc==13.*'`"),
        (&[], (13, 0), 70, "none was found", FOR_12),
        (&[V13_0], (12, 8), 90, "13.0 is newer than the driver", FOR_12),
        (&[V13_0, V13_0], (13, 0), 70, "but 13.0 does not compile for sm_70. ", FOR_12),
    ] {
        let none = Compiler::choose(&only(installed), driver, gpu).err().unwrap();
        let error = allring_base::InternalError::from(none).to_string();
        assert!(error.contains(reason) && error.contains(advice), "{error}");
    }
}

/// PyTorch loads NVRTC by its path. The loader then has it, but not its built-in functions.
#[test]
#[ignore = "needs NVRTC 13.0"]
fn an_nvrtc_that_the_program_has_loaded_makes_ptx_for_a_newer_gpu() {
    const FOLDER: &str = "LOADED_NVRTC";
    // A process of its own has loaded nothing else.
    let Some(folder) = std::env::var_os(FOLDER).map(PathBuf::from) else {
        let mut child = Command::new(std::env::current_exe().unwrap());
        child.args([std::thread::current().name().unwrap(), "--exact", "--ignored"]);
        let output = child.env(FOLDER, &only(&[V13_0])[0]).output().unwrap();
        return assert!(output.status.success(), "{output:?}");
    };
    // SAFETY: it is NVIDIA's library.
    let _loaded = unsafe { libloading::Library::new(folder.join("libnvrtc.so.13")) }.unwrap();
    let compiler = Compiler::choose(&[PathBuf::new(), folder], V13_0, 130).unwrap();
    let ptx = compile(&compiler, &[quickly()]).unwrap();
    // The driver reads it up to a zero byte.
    let ptx = std::ffi::CStr::from_bytes_with_nul(&ptx).unwrap().to_str().unwrap();
    assert!(ptx.contains(".target sm_120\n") && ptx.contains(".entry collective("));
}
