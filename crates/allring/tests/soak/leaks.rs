//! What a rank holds, and what a job could leave behind.

use std::collections::BTreeSet;
use std::fs;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use rustix::io::Errno;
use rustix::process::{WaitOptions, getpid, set_child_subreaper, wait};

fn entries(folder: impl AsRef<Path>) -> impl Iterator<Item = PathBuf> {
    fs::read_dir(folder).into_iter().flatten().flatten().map(|entry| entry.path())
}

#[derive(Debug, PartialEq)]
pub(crate) struct Holdings {
    descriptors: usize,
    threads: usize,
    pub mappings: usize,
}

impl Holdings {
    pub(crate) fn now() -> Self {
        Self {
            descriptors: entries("/proc/self/fd").count(),
            threads: entries("/proc/self/task").count(),
            mappings: fs::read_to_string("/proc/self/maps").unwrap().matches("/memfd:").count(),
        }
    }

    /// A thread is still listed for a moment after it has been joined.
    pub(crate) fn assert_restored(&self) {
        let start = Instant::now();
        while Self::now() != *self && start.elapsed() < Duration::from_secs(10) {
            std::thread::sleep(Duration::from_millis(1));
        }
        assert_eq!(Self::now(), *self, "a leak");
    }
}

/// Makes any process that a rank leaves behind a child of this one.
pub(crate) fn adopt_orphans() {
    set_child_subreaper(Some(getpid())).unwrap();
}

/// The inode numbers of a process's sockets.
pub(crate) fn sockets_of(pid: u32) -> impl Iterator<Item = String> {
    entries(format!("/proc/{pid}/fd")).filter_map(|path| {
        let target = fs::read_link(path).ok()?;
        Some(target.to_str()?.strip_prefix("socket:[")?.strip_suffix(']')?.to_owned())
    })
}

/// Checks a job whose ranks have all been waited for. `scratch` was their home and temporary folder.
pub(crate) fn assert_nothing_is_left(sockets: &BTreeSet<String>, scratch: &Path) {
    assert_eq!(wait(WaitOptions::NOHANG).err(), Some(Errno::CHILD), "a process is left");
    for (table, inode_column) in [("/proc/net/unix", 6), ("/proc/net/tcp", 9)] {
        for line in fs::read_to_string(table).unwrap().lines() {
            let inode = line.split_whitespace().nth(inode_column).unwrap_or_default();
            assert!(!sockets.contains(inode), "a socket is left: {line}");
        }
    }
    let shared = entries("/dev/shm").filter(|path| path.to_string_lossy().contains("allring"));
    assert_eq!(entries(scratch).chain(shared).next(), None, "a file is left");
}
