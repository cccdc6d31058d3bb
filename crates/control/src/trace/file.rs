//! The file of a trace: a header, an event on each line, and a trailer. Writers take turns under a lock, and
//! each writes over the trailer, so the file is whole JSON between writes, however the job ends.

use std::fs::{File, TryLockError};
use std::io;
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::time::{Duration, Instant, SystemTime};

/// The seconds of the Unix time that timestamps count from stand between the two.
const HEADER: [&str; 2] = [
    r#"{"allring_trace_version":1,"epoch":"#,
    ",\"traceEvents\":[{\"ph\":\"M\",\"name\":\"allring\",\"pid\":0}\n",
];
const TRAILER: &[u8] = b"]}\n";

/// Timestamps must be positive on hosts whose clocks are this far behind.
const SKEW: Duration = Duration::from_secs(3600);
/// A frozen rank may hold the lock.
const PATIENCE: Duration = Duration::from_secs(5);
/// No line is longer.
const TAIL: u64 = 4096;

pub struct TraceFile {
    file: File,
    pub(super) epoch: SystemTime,
}

impl TraceFile {
    /// Starts a trace, or joins the one that is there. Any other content is refused.
    pub fn open(path: &Path) -> io::Result<Self> {
        let file =
            File::options().read(true).write(true).create(true).truncate(false).open(path)?;
        if !file.metadata()?.is_file() {
            return Err(io::Error::other("it is not a plain file"));
        }
        let seconds = locked(&file, || {
            let mut start = [0; 64];
            let len = file.read_at(&mut start, 0)?;
            if len > 0 {
                return read_epoch(&start[..len])
                    .ok_or_else(|| io::Error::other("it exists, and is not a trace"));
            }
            let now = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();
            let seconds = now.saturating_sub(SKEW).as_secs() as u32;
            let header = format!("{}{seconds}{}", HEADER[0], HEADER[1]);
            file.write_all_at(&[header.as_bytes(), TRAILER].concat(), 0).map(|()| seconds)
        })?;
        Ok(Self { file, epoch: SystemTime::UNIX_EPOCH + Duration::from_secs(seconds.into()) })
    }

    /// Each line starts with a comma. `WouldBlock` means that nothing was written.
    pub(super) fn append(&self, lines: &[u8]) -> io::Result<()> {
        if lines.is_empty() {
            return Ok(());
        }
        locked(&self.file, || {
            let end = self.end_of_events()?;
            let text = [lines, TRAILER].concat();
            let write = |text: &[u8]| {
                self.file.write_all_at(text, end).and(self.file.set_len(end + text.len() as u64))
            };
            // A full disk must not spoil what is there.
            write(&text).inspect_err(|_| drop(write(TRAILER)))
        })
    }

    /// A writer that was killed may have left part of a line in place of the trailer.
    fn end_of_events(&self) -> io::Result<u64> {
        let len = self.file.metadata()?.len();
        let (start, mut tail) = (len.saturating_sub(TAIL), vec![0; len.min(TAIL) as usize]);
        self.file.read_exact_at(&mut tail, start)?;
        let events = tail.strip_suffix(TRAILER).unwrap_or(&tail);
        let last = events.iter().rposition(|&byte| byte == b'\n');
        Ok(start
            + 1
            + last.ok_or_else(|| io::Error::other("the file has been overwritten"))? as u64)
    }
}

fn read_epoch(start: &[u8]) -> Option<u32> {
    let rest = std::str::from_utf8(start).ok()?.strip_prefix(HEADER[0])?;
    rest.split_once(',')?.0.parse().ok()
}

fn locked<T>(file: &File, work: impl FnOnce() -> io::Result<T>) -> io::Result<T> {
    let start = Instant::now();
    loop {
        match file.try_lock() {
            Ok(()) => {
                let done = work();
                return file.unlock().and(done);
            }
            Err(TryLockError::WouldBlock) if start.elapsed() < PATIENCE => {
                std::thread::sleep(Duration::from_millis(1) + start.elapsed() / 16)
            }
            Err(error) => return Err(error.into()),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_write_that_was_cut_short_is_mended_by_the_next() {
        let file = tempfile::NamedTempFile::new().unwrap();
        let trace = TraceFile::open(file.path()).unwrap();
        trace.append(b",{\"n\":1}\n,{\"n\":2,\"long\":\"enough to outlast the next\"}\n").unwrap();
        trace.file.set_len(trace.file.metadata().unwrap().len() - 6).unwrap();
        TraceFile::open(file.path()).unwrap().append(b",{\"n\":3}\n").unwrap();
        let json: serde_json::Value =
            serde_json::from_slice(&std::fs::read(file.path()).unwrap()).unwrap();
        assert_eq!(
            json["traceEvents"].as_array().unwrap()[1..],
            [1, 3].map(|n| serde_json::json!({"n": n}))
        );
    }
}
