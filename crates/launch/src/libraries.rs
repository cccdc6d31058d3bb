//! Finds libraries that a process has already loaded.

use std::fmt::Display;
use std::path::{Path, PathBuf};

use libloading::os::unix::{Library, RTLD_LAZY};

/// The files mapped by `process`, an id or `"self"`, whose names start with `prefix`.
pub(crate) fn mapped(process: impl Display, prefix: &str) -> Vec<PathBuf> {
    let maps = std::fs::read(format!("/proc/{process}/maps")).unwrap_or_default();
    let maps = String::from_utf8_lossy(&maps);
    let paths = maps.lines().filter_map(|line| Some(Path::new(&line[line.find('/')?..])));
    let named = |path: &&Path| {
        path.file_name().is_some_and(|name| name.as_encoded_bytes().starts_with(prefix.as_bytes()))
    };
    let mut paths: Vec<_> = paths.filter(named).map(Path::to_owned).collect();
    paths.dedup();
    paths
}

/// This process's libraries whose names start with `prefix`, even those that were loaded privately.
pub(crate) fn loaded(prefix: &str) -> impl Iterator<Item = Library> {
    // SAFETY: with RTLD_NOLOAD nothing is loaded, so no initialiser runs.
    let reopen =
        |path: PathBuf| unsafe { Library::open(Some(&path), RTLD_LAZY | libc::RTLD_NOLOAD) }.ok();
    mapped("self", prefix).into_iter().filter_map(reopen)
}
