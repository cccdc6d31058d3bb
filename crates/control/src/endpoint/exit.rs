//! Says goodbye for endpoints that are still open when the process calls `exit`, so that a rank which
//! never drops its communicator is not taken for dead by peers that are still finishing.

use std::sync::atomic::Ordering::Acquire;
use std::sync::{Arc, Mutex, Once, Weak};
use std::time::{Duration, Instant};

use super::{Command, Shared};
use crate::lock;

const PATIENCE: Duration = Duration::from_secs(1);
const PATIENCE_FOR_TRACES: Duration = Duration::from_secs(60);

/// With the process that opened each, since a forked child must not speak for its parent.
static OPEN: Mutex<Vec<(u32, Weak<Shared>)>> = Mutex::new(Vec::new());

pub(super) fn remember(shared: &Arc<Shared>) {
    static HOOKED: Once = Once::new();
    // SAFETY: registers a function that never unwinds.
    HOOKED.call_once(|| _ = unsafe { libc::atexit(say_goodbye) });
    let mut open = lock(&OPEN);
    open.retain(|entry| entry.1.strong_count() > 0);
    open.push((std::process::id(), Arc::downgrade(shared)));
}

extern "C" fn say_goodbye() {
    // In a forked child the lock may be held by a thread that does not exist.
    let Ok(open) = OPEN.try_lock() else { return };
    let ours: Vec<_> = open
        .iter()
        .filter(|entry| entry.0 == std::process::id())
        .filter_map(|entry| entry.1.upgrade())
        .collect();
    ours.iter().for_each(|shared| shared.command(Command::Leave));
    let tracing = ours.iter().any(|shared| shared.tracer.is_some());
    let (start, patience) = (Instant::now(), if tracing { PATIENCE_FOR_TRACES } else { PATIENCE });
    while !ours.iter().all(|shared| shared.left.load(Acquire)) && start.elapsed() < patience {
        std::thread::sleep(Duration::from_micros(200));
    }
}
