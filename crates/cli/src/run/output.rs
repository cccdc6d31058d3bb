//! Passes a rank's output on a line at a time, behind its rank.

use std::fs::File;
use std::io::{self, Read, Write};
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread::JoinHandle;

use rustix::event::{PollFd, PollFlags, Timespec, poll};

/// A longer line is broken, so that output with no newlines needs no more memory than this.
const LONGEST_LINE: usize = 1 << 20;

/// Dropping it waits until what the rank has written is out. It does not wait for the pipe to close,
/// which a daemon that the rank started could put off for ever.
pub(super) struct Relay {
    ended: Arc<AtomicBool>,
    thread: Option<JoinHandle<io::Result<()>>>,
}

impl Relay {
    pub(super) fn start(
        rank: usize,
        pipe: OwnedFd,
        to: impl Write + Send + 'static,
    ) -> io::Result<Self> {
        let ended = Arc::new(AtomicBool::new(false));
        let flag = Arc::clone(&ended);
        let thread =
            std::thread::Builder::new().spawn(move || relay(rank, pipe.into(), to, &flag))?;
        Ok(Self { ended, thread: Some(thread) })
    }
}

impl Drop for Relay {
    fn drop(&mut self) {
        self.ended.store(true, Ordering::Release);
        // If our own output is closed, the rank has found out through its pipe.
        let _ = self.thread.take().map(JoinHandle::join);
    }
}

fn relay(rank: usize, mut pipe: File, mut to: impl Write, ended: &AtomicBool) -> io::Result<()> {
    let label = format!("[{rank}] ").into_bytes();
    let mut line = label.clone();
    // As large as a pipe can be made, so that one read after the end empties it.
    let mut chunk = vec![0; 1 << 20];
    let mut last_read = false;
    while !last_read {
        last_read = ended.load(Ordering::Acquire);
        let timeout = Timespec { tv_sec: 0, tv_nsec: if last_read { 0 } else { 100_000_000 } };
        if rustix::io::retry_on_intr(|| {
            poll(&mut [PollFd::new(&pipe, PollFlags::IN)], Some(&timeout))
        })? == 0
        {
            continue;
        }
        let len = pipe.read(&mut chunk)?;
        last_read |= len == 0;
        for part in chunk[..len].split_inclusive(|&byte| byte == b'\n') {
            line.extend(part);
            if line.ends_with(b"\n") || line.len() > LONGEST_LINE {
                finish_line(&mut line, label.len(), &mut to)?;
            }
        }
    }
    if line.len() > label.len() { finish_line(&mut line, label.len(), &mut to) } else { Ok(()) }
}

/// One write holds the stream's lock throughout, so lines of different ranks never mix.
fn finish_line(line: &mut Vec<u8>, label_len: usize, to: &mut impl Write) -> io::Result<()> {
    if !line.ends_with(b"\n") {
        line.push(b'\n');
    }
    to.write_all(line)?;
    line.truncate(label_len);
    Ok(())
}
