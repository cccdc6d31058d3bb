//! Logging in the manner of `NCCL_DEBUG`, and the reading of environment variables.
#![forbid(unsafe_code)]

mod variables;

use std::fmt;
use std::fs::File;
use std::io::Write;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};
use std::sync::{Mutex, MutexGuard, PoisonError};

use allring_plan::{ErrorKind, Fault, Keyword, Rank};
pub use variables::{parse_switch, text_variable, variable};

/// How much allring prints. Each level includes the ones before it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
#[non_exhaustive]
pub enum LogLevel {
    /// Nothing.
    None,
    /// The version, once.
    Version,
    /// Errors, and ranks that are late. With no level set, only what is not returned as an error.
    Warn,
    /// Set-up, and the transports and algorithms that were chosen.
    Info,
    /// As `Info`, and the process aborts after printing a warning.
    Abort,
    /// Every call. Does not abort.
    Trace,
}

impl Keyword for LogLevel {
    const ALL: &[Self] =
        &[Self::None, Self::Version, Self::Warn, Self::Info, Self::Abort, Self::Trace];

    fn name(self) -> &'static str {
        ["NONE", "VERSION", "WARN", "INFO", "ABORT", "TRACE"][self as usize]
    }
}

#[derive(Clone, Copy, Debug)]
pub enum Subsystem {
    Init,
    Bootstrap,
    Coll,
    P2p,
    Shm,
    Net,
    Tuning,
    Alloc,
}

const SUBSYSTEMS: [&str; 8] = ["INIT", "BOOTSTRAP", "COLL", "P2P", "SHM", "NET", "TUNING", "ALLOC"];

/// NCCL's other subsystems, accepted so that an existing setting keeps working. They print nothing.
const SILENT_SUBSYSTEMS: [&str; 11] = [
    "GRAPH",
    "ENV",
    "CALL",
    "PROXY",
    "NVLS",
    "REG",
    "PROFILE",
    "RAS",
    "DESTROY",
    "ALLOC_HOST",
    "GIN",
];

const ALL_SUBSYSTEMS: u32 = (1 << SUBSYSTEMS.len()) - 1;

/// Set when the user chose the level.
const CHOSEN: u32 = 1 << 15;

/// The level, above [`CHOSEN`] and a bit for each subsystem.
static FILTER: AtomicU32 = AtomicU32::new((LogLevel::Warn as u32) << 16 | ALL_SUBSYSTEMS);
static SINK: Mutex<Sink> = Mutex::new(Sink { configured: false, announced: false, file: None });

struct Sink {
    configured: bool,
    announced: bool,
    file: Option<File>,
}

fn sink() -> MutexGuard<'static, Sink> {
    SINK.lock().unwrap_or_else(PoisonError::into_inner)
}

fn level() -> LogLevel {
    LogLevel::ALL[(FILTER.load(Relaxed) >> 16) as usize]
}

/// Parses `A,B`, or `^A,B` for all but those.
fn parse_subsystems(text: &str) -> Result<u32, String> {
    let (inverted, list) = text.trim().strip_prefix('^').map_or((false, text), |list| (true, list));
    let mut mask = 0;
    for name in list.split(',').map(|name| name.trim().to_ascii_uppercase()) {
        mask |= match SUBSYSTEMS.iter().position(|known| *known == name) {
            Some(index) => 1 << index,
            None if name == "ALL" => ALL_SUBSYSTEMS,
            None if name.is_empty() || SILENT_SUBSYSTEMS.contains(&&*name) => 0,
            None => return Err(format!("{name} is not ALL or one of {}", SUBSYSTEMS.join(", "))),
        };
    }
    Ok(if inverted { ALL_SUBSYSTEMS & !mask } else { mask })
}

pub fn host_name() -> String {
    rustix::system::uname().nodename().to_string_lossy().into_owned()
}

/// Opens for appending, so that ranks can share a file. `%h` is the host and `%p` the process.
fn open(pattern: &str) -> std::io::Result<File> {
    let expand = |part: &str| {
        part.replace("%h", &host_name()).replace("%p", &std::process::id().to_string())
    };
    let path = pattern.split("%%").map(expand).collect::<Vec<_>>().join("%");
    File::options().create(true).append(true).open(path)
}

/// Sets up logging. Whatever is `None` comes from its variable.
pub fn configure(
    level: Option<LogLevel>,
    subsystems: Option<&str>,
    file: Option<&str>,
) -> Result<(), Fault> {
    configure_sink(&mut sink(), level, subsystems, file)
}

fn configure_sink(
    sink: &mut Sink,
    level: Option<LogLevel>,
    subsystems: Option<&str>,
    file: Option<&str>,
) -> Result<(), Fault> {
    let bad = |text| Fault::new(ErrorKind::Configuration, text);
    let level = match level {
        None => variable(&["ALLRING_DEBUG", "NCCL_DEBUG"], LogLevel::from_name)?,
        set => set,
    };
    let subsystems = match subsystems {
        None => variable(&["ALLRING_DEBUG_SUBSYS", "NCCL_DEBUG_SUBSYS"], parse_subsystems)?,
        Some(text) => Some(parse_subsystems(text).map_err(bad)?),
    };
    sink.file = match file {
        None => variable(&["ALLRING_DEBUG_FILE", "NCCL_DEBUG_FILE"], open)?,
        Some(path) => Some(open(path).map_err(|error| bad(format!("log file {path:?}: {error}")))?),
    };
    let filter =
        (level.unwrap_or(LogLevel::Warn) as u32) << 16 | subsystems.unwrap_or(ALL_SUBSYSTEMS);
    FILTER.store(filter | if level.is_some() { CHOSEN } else { 0 }, Relaxed);
    sink.configured = true;
    // The default level shows warnings, but the version only appears when asked for.
    if level >= Some(LogLevel::Version) && !std::mem::replace(&mut sink.announced, true) {
        sink.print(concat!("allring version ", env!("CARGO_PKG_VERSION"), "\n"));
    }
    Ok(())
}

/// Reads the variables, unless logging is already set up.
pub fn ensure_configured() -> Result<(), Fault> {
    let mut sink = sink();
    if sink.configured { Ok(()) } else { configure_sink(&mut sink, None, None, None) }
}

impl Sink {
    /// Writes a line whole. A log that cannot be written is no reason to fail a call.
    fn print(&mut self, line: &str) {
        let _ = match &mut self.file {
            Some(file) => file.write_all(line.as_bytes()),
            None => std::io::stderr().write_all(line.as_bytes()),
        };
    }
}

/// Whether the user chose a level. Without one, an error that is returned is not also printed.
pub fn level_was_chosen() -> bool {
    FILTER.load(Relaxed) & CHOSEN != 0
}

/// Subsystems filter INFO and TRACE. Warnings always pass.
#[inline]
pub fn enabled(level: LogLevel, subsystem: Subsystem) -> bool {
    let filter = FILTER.load(Relaxed);
    filter >> 16 >= level as u32 && (level == LogLevel::Warn || filter & 1 << subsystem as u32 != 0)
}

#[cold]
pub fn write(at: LogLevel, subsystem: Subsystem, rank: Option<Rank>, message: fmt::Arguments<'_>) {
    let rank = rank.map(|rank| format!(" [{rank}]")).unwrap_or_default();
    let line = format!(
        "{:.6} {}:{}{rank} allring {} {} {}\n",
        jiff::Timestamp::now(),
        printable(&host_name()),
        std::process::id(),
        at.name(),
        SUBSYSTEMS[subsystem as usize],
        printable(&message.to_string()),
    );
    sink().print(&line);
    if at == LogLevel::Warn && level() == LogLevel::Abort {
        std::process::abort();
    }
}

/// Escapes control characters, so that text from users and peers cannot forge lines or drive a terminal.
pub fn printable(text: &str) -> String {
    let mut clean = String::with_capacity(text.len());
    for character in text.chars() {
        match character.is_control() {
            true => clean.extend(character.escape_default()),
            false => clean.push(character),
        }
    }
    clean
}

/// `log!(Info, Net, rank, "…")`, where `rank` is a rank or `None`.
#[macro_export]
macro_rules! log {
    ($level:ident, $subsystem:ident, $rank:expr, $($message:tt)+) => {
        if $crate::enabled($crate::LogLevel::$level, $crate::Subsystem::$subsystem) {
            $crate::write(
                $crate::LogLevel::$level,
                $crate::Subsystem::$subsystem,
                $rank.into(),
                format_args!($($message)+),
            );
        }
    };
}
