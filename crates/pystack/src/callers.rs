//! The line of the user's program that makes a call. Each line is decoded once, and a call keeps only its number.

use std::sync::atomic::AtomicU8;
use std::sync::atomic::Ordering::Relaxed;

use allring_base::CallerId;
use once_cell::race::OnceBox;

use crate::frames::{Frame, Frames};
use crate::interpreter::Interpreter;
use crate::memory::{CheckedMemory, DirectMemory, Memory};

/// Files that make calls on the user's behalf.
const LIBRARY_PATHS: [&str; 6] = [
    "-packages/torch/",
    "/torch/distributed/",
    "/allring/_",
    "/allring/torch/_",
    "/contextlib.py",
    "<frozen ",
];

struct KnownFrame {
    identity: [usize; 6],
    /// `None` in a library.
    text: Option<String>,
}

/// A hash table that only grows. It takes no lock, so a forked child can go on with it.
static KNOWN: [OnceBox<KnownFrame>; 1 << 13] = [const { OnceBox::new() }; _];
const MAX_PROBES: usize = 16;

/// The innermost line of this thread that is outside PyTorch and allring.
///
/// # Safety
/// The thread must hold the GIL, or be the one that will finalise Python, so that its state is not freed meanwhile.
#[inline]
pub unsafe fn caller() -> CallerId {
    let find = || {
        let interpreter = Interpreter::get()?;
        let thread = interpreter.own_thread().filter(|&own| has_known_layout(interpreter, own))?;
        // SAFETY: these are our own frames, and their layout has been checked.
        let memory = unsafe { DirectMemory::new() };
        for frame in Frames::of(interpreter, &memory, thread)? {
            if let (slot, true) = look_up(&frame?, interpreter, &memory)? {
                return Some(CallerId(slot as u32 + 1));
            }
        }
        None
    };
    find().unwrap_or_default()
}

/// As [`caller`], for C code. Only the main thread's line is found.
#[inline]
pub fn caller_without_gil() -> CallerId {
    thread_local!(static IS_MAIN: bool = rustix::thread::gettid() == rustix::process::getpid());
    match Interpreter::get().is_some() && IS_MAIN.with(bool::clone) {
        // SAFETY: the main thread is the one that finalises Python.
        true => unsafe { caller() },
        false => CallerId::default(),
    }
}

pub fn describe_caller(CallerId(number): CallerId) -> Option<&'static str> {
    KNOWN.get(number.checked_sub(1)? as usize)?.get()?.text.as_deref()
}

/// The frame's slot, and whether it is the user's.
#[inline]
fn look_up(
    frame: &Frame,
    interpreter: &Interpreter,
    memory: &impl Memory,
) -> Option<(usize, bool)> {
    let identity = frame.identity(interpreter, memory)?;
    let start = (identity[0] as u64).wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 40;
    let decode = || {
        let line = frame.source_line(interpreter, memory).flatten();
        let line = line.filter(|line| !LIBRARY_PATHS.iter().any(|path| line.file.contains(path)));
        Box::new(KnownFrame { identity, text: line.map(|line| line.to_string()) })
    };
    (0..MAX_PROBES).map(|probe| (start as usize + probe) % KNOWN.len()).find_map(|slot| {
        let known = KNOWN[slot].get_or_init(decode);
        (known.identity == identity).then_some((slot, known.text.is_some()))
    })
}

/// Whether a stack decodes with checked reads. It does not in a build with another layout, such as one with no GIL.
#[inline]
fn has_known_layout(interpreter: &Interpreter, thread: usize) -> bool {
    /// Lower values count the tries that found no frame, and so proved nothing.
    const WRONG: u8 = 16;
    const RIGHT: u8 = u8::MAX;
    static LAYOUT: AtomicU8 = AtomicU8::new(0);
    let tries = LAYOUT.load(Relaxed);
    if tries < WRONG {
        let count_lines = || {
            let memory = CheckedMemory::open()?;
            let decode = |frame: Option<Frame>| {
                frame?.source_line(interpreter, &memory).map(|line| usize::from(line.is_some()))
            };
            Frames::of(interpreter, &memory, thread)?.map(decode).sum::<Option<usize>>()
        };
        let verdict =
            count_lines().map_or(WRONG, |lines| if lines > 0 { RIGHT } else { tries + 1 });
        LAYOUT.fetch_max(verdict, Relaxed);
    }
    LAYOUT.load(Relaxed) == RIGHT
}
