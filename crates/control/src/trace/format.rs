//! Turns one rank's events into lines of a trace.

use std::collections::{HashMap, HashSet};
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant, SystemTime};

use allring_log::log;
use allring_plan::{Keyword, Rank, Signature};
use serde_json::{Value, json};

use super::{Event, Happening, MOST_EVENTS, Track};
use crate::Card;
use crate::recorder::Entry;
use crate::secret::fingerprint;
use crate::wire::{Lane, encode};

/// One line of the timeline: a track's calls, or its waits.
type Row = (Track, bool);

pub(super) struct Formatter {
    pub lines: Vec<u8>,
    /// The same moment by both clocks, the second in microseconds of the trace.
    start: (Instant, f64),
    /// Process ids repeat between hosts, so this is a hash.
    pid: u32,
    rows: HashSet<Row>,
    names: HashMap<u32, Box<str>>,
}

/// Returns how long the reading took, which shows if it was interrupted, and the time by both clocks.
fn read_clocks(epoch: SystemTime) -> (Duration, Instant, Duration) {
    let (at, since) = (Instant::now(), epoch.elapsed().unwrap_or_default());
    (at.elapsed(), at, since)
}

impl Formatter {
    pub(super) fn new(epoch: SystemTime, cards: &[Card], rank: Rank) -> Self {
        /// A process is named after the first job that it joins.
        static NAMED: AtomicU64 = AtomicU64::new(0);
        let card = &cards[rank];
        let start = (0..3).map(|_| read_clocks(epoch)).min_by_key(|reading| reading.0);
        let start =
            start.map_or((Instant::now(), 0.0), |(_, at, since)| (at, since.as_secs_f64() * 1e6));
        let (lines, rows, names) = Default::default();
        let mut formatter = Self { lines, start, pid: card.process as u32 >> 1, rows, names };
        if NAMED.swap(card.process, Relaxed) != card.process {
            let name = match cards.iter().filter(|other| other.process == card.process).count() {
                1 => format!("rank {rank} ({})", card.whereabouts()),
                _ => card.whereabouts(),
            };
            formatter.write(json!({"ph": "M", "name": "process_name", "args": {"name": name}}));
        }
        formatter
    }

    fn write(&mut self, mut event: Value) {
        event["pid"] = self.pid.into();
        self.lines.extend(format!(",{event}\n").as_bytes());
    }

    fn tid(&self, (Track { group, rank, lane }, waits): Row) -> u32 {
        fingerprint(&[&encode(&(group, rank, lane, waits))]) as u32 >> 1
    }

    fn title(&self, (Track { group, rank, lane }, waits): Row) -> String {
        let what = match lane {
            Lane::Collective => "collectives",
            Lane::Mail => "sends and receives",
            Lane::Cuda => "CUDA calls",
            _ => "CUDA calls through the host",
        };
        let group = self.names.get(&group).map_or_else(|| format!("{group:08x}"), Box::to_string);
        format!("{}{what} ({group}, rank {rank})", if waits { "waits in " } else { "" })
    }

    fn name_row(&mut self, row: Row) {
        let (tid, name) = (self.tid(row), self.title(row));
        self.write(json!({"ph": "M", "name": "thread_name", "tid": tid, "args": {"name": name}}));
    }

    pub(super) fn add(&mut self, Event { at, track, happening }: Event) {
        let mut time = self.start.1 + (at - self.start.0).as_secs_f64() * 1e6;
        let row = (track, matches!(happening, Happening::Waited(..)));
        let call = |phase, call: Signature, peer| {
            let name = call.collective().map_or("unknown", Keyword::name);
            json!({"ph": phase, "name": name, "args": {"call": Entry { call, peer, hash: 0 }.to_string()}})
        };
        // Sends and receives overlap, and these find each other by their id.
        let overlapping = |mut event: Value, number| {
            event["cat"] = "message".into();
            event["name"] = self.title(row).into();
            event["id2"] = json!({"local": format!("{:08x}-{}-{number}", track.group, track.rank)});
            event
        };
        let mut event = match happening {
            Happening::Began(signature) => call("B", signature, None),
            Happening::Ended(Some(algorithm)) => {
                json!({"ph": "E", "args": {"algorithm": algorithm.name()}})
            }
            Happening::Ended(None) => json!({"ph": "E", "args": {"failed": true}}),
            Happening::Posted(number, signature, peer) => {
                overlapping(call("b", signature, peer), number)
            }
            Happening::Delivered(number) => overlapping(json!({"ph": "e"}), number),
            Happening::Enqueued(signature, peer) => call("i", signature, peer),
            Happening::Waited(peer, length) => {
                let length = length.as_nanos() as f64 / 1e3;
                time -= length;
                json!({"ph": "X", "name": format!("waiting for rank {peer}"), "dur": length})
            }
            Happening::Overflowed => {
                log!(Warn, Init, track.rank, "the trace stops here, at {MOST_EVENTS} events");
                json!({"ph": "i", "name": "the trace is full"})
            }
            Happening::Named(name) => {
                self.names.insert(track.group, name);
                // They are named again when they are next used.
                return self.rows.retain(|row| row.0.group != track.group);
            }
        };
        if track.lane != Lane::Mail && self.rows.insert(row) {
            self.name_row(row);
        }
        event["tid"] = self.tid(row).into();
        event["ts"] = ((time * 1e3).round() / 1e3).into();
        self.write(event);
    }
}
