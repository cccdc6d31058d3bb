//! Compiles plugin.c, whose first lines list its settings.

use std::io::Write;
use std::process::{Command, Stdio};
use std::sync::{Mutex, PoisonError};

pub(crate) const FOLDER: &str = concat!(env!("CARGO_TARGET_TMPDIR"), "/plugins");

/// The value of `NCCL_NET_PLUGIN` that finds this build when the loader searches [`FOLDER`].
pub(crate) fn name(settings: &str) -> String {
    settings.replace(|character: char| !character.is_ascii_alphanumeric(), "_")
}

/// Returns the library's path. `settings` are macro definitions, as in `VERSION=6 FAIL="init"`.
pub(crate) fn build(settings: &str) -> String {
    static BUILT: Mutex<Vec<String>> = Mutex::new(Vec::new());
    let mut built = BUILT.lock().unwrap_or_else(PoisonError::into_inner);
    let path = format!("{FOLDER}/libnccl-net-{}.so", name(settings));
    if !built.contains(&path) {
        // Another test program may have the library loaded, so it is replaced, not overwritten.
        let draft = format!("{path}.{}", std::process::id());
        std::fs::create_dir_all(FOLDER).unwrap();
        let mut compiler = Command::new("cc")
            .args(["-shared", "-fPIC", "-Wall", "-Wno-unused-variable", "-o", &draft])
            .args(settings.split(' ').map(|setting| format!("-D{setting}")))
            .args(["-x", "c", "-"])
            .stdin(Stdio::piped())
            .spawn()
            .expect("running cc");
        compiler.stdin.take().unwrap().write_all(include_bytes!("plugin.c")).unwrap();
        assert!(compiler.wait().unwrap().success(), "compiling the plugin with {settings}");
        std::fs::rename(draft, &path).unwrap();
        built.push(path.clone());
    }
    path
}
