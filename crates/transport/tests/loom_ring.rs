//! The shared-memory ring under loom, which tries the interleavings with up to four preemptions
//! and the reorderings that the memory model allows, and fails on a data race.

use std::sync::atomic::Ordering::{self, Relaxed};

use allring_plan::Signature;
use allring_transport::shm::ring::{ALIGNMENT, Consumer, Memory, Producer, Spot};
use loom::cell::UnsafeCell;
use loom::sync::Arc;
use loom::sync::atomic::AtomicU32;
use loom::thread;

const CELLS: usize = 2;
const LINES: usize = 4;

#[derive(Clone, Copy, PartialEq)]
enum Weaken {
    Nothing,
    Stamp,
    Released,
}

struct Model {
    weaken: Weaken,
    stamps: [AtomicU32; CELLS],
    released: AtomicU32,
    headers: [UnsafeCell<(Signature, u32)>; CELLS],
    inline: [UnsafeCell<u64>; CELLS],
    lines: [UnsafeCell<u64>; LINES],
}

impl Model {
    fn payload(&self, spot: Spot, len: usize) -> &[UnsafeCell<u64>] {
        match spot {
            Spot::Cell(cell) => &self.inline[cell..=cell],
            Spot::Area(offset) => &self.lines[offset / ALIGNMENT..][..len.div_ceil(ALIGNMENT)],
        }
    }
}

fn read<T: Copy>(cell: &UnsafeCell<T>) -> T {
    // SAFETY: loom checks this access.
    cell.with(|value| unsafe { *value })
}

fn write<T>(cell: &UnsafeCell<T>, new: T) {
    // SAFETY: loom checks this access.
    cell.with_mut(|value| unsafe { *value = new });
}

impl Memory for Model {
    fn load_stamp(&self, cell: usize, order: Ordering) -> u32 {
        self.stamps[cell].load(order)
    }

    fn store_stamp(&self, cell: usize, stamp: u32, order: Ordering) {
        self.stamps[cell].store(stamp, if self.weaken == Weaken::Stamp { Relaxed } else { order });
    }

    fn load_released(&self, order: Ordering) -> u32 {
        self.released.load(order)
    }

    fn store_released(&self, count: u32, order: Ordering) {
        self.released.store(count, if self.weaken == Weaken::Released { Relaxed } else { order });
    }

    fn read_header(&self, cell: usize) -> (Signature, u32) {
        read(&self.headers[cell])
    }

    fn write_header(&self, cell: usize, signature: &Signature, len: u32) {
        write(&self.headers[cell], (*signature, len));
    }
}

/// Sends what is left of `lengths`, and stops when the ring is full. A thread that spun instead would
/// give loom endless interleavings.
fn send(memory: &Model, producer: &mut Producer<CELLS>, lengths: &[usize], sent: &mut usize) {
    while let Some(&len) = lengths.get(*sent)
        && let Some(spot) = producer.reserve(memory, len)
    {
        *sent += 1;
        let sequence = *sent as u64;
        memory.payload(spot, len).iter().for_each(|line| write(line, sequence));
        producer.commit(memory, &Signature { sequence, ..Signature::default() }, len);
    }
}

/// Receives and checks messages until the ring is empty.
fn receive(
    memory: &Model,
    consumer: &mut Consumer<CELLS>,
    lengths: &[usize],
    received: &mut usize,
) {
    while let Some((signature, len)) = consumer.peek(memory) {
        assert_eq!(len, lengths[*received]);
        *received += 1;
        assert_eq!(signature.sequence, *received as u64);
        let payload = memory.payload(consumer.locate(len), len);
        assert!(payload.iter().all(|line| read(line) == signature.sequence));
        consumer.release(memory);
    }
}

fn transfer(lengths: &'static [usize], weaken: Weaken) {
    let mut model = loom::model::Builder::new();
    model.preemption_bound = Some(4);
    model.check(move || {
        let (stamps, released, headers, inline, lines) = Default::default();
        let memory = Arc::new(Model { weaken, stamps, released, headers, inline, lines });
        let shared = Arc::clone(&memory);
        let sender = thread::spawn(move || {
            let (mut producer, mut sent) = (Producer::new(LINES * ALIGNMENT), 0);
            send(&shared, &mut producer, lengths, &mut sent);
            (producer, sent)
        });
        let (mut consumer, mut received) = (Consumer::new(LINES * ALIGNMENT), 0);
        receive(&memory, &mut consumer, lengths, &mut received);
        // Wherever the race stopped, the rest must still get through.
        let (mut producer, mut sent) = sender.join().unwrap();
        for _ in lengths {
            send(&memory, &mut producer, lengths, &mut sent);
            receive(&memory, &mut consumer, lengths, &mut received);
        }
        assert_eq!(received, lengths.len());
    });
}

#[test]
fn cells_are_reused_without_a_race() {
    transfer(&[8, 0, 32, 8, 8], Weaken::Nothing);
}

#[test]
fn the_payload_area_wraps_without_a_race() {
    transfer(&[128, 64, 128, 8, 100], Weaken::Nothing);
}

#[test]
#[should_panic(expected = "Causality violation")]
fn the_model_notices_a_stamp_that_does_not_publish() {
    transfer(&[64], Weaken::Stamp);
}

#[test]
#[should_panic(expected = "Causality violation")]
fn the_model_notices_a_release_that_does_not_publish() {
    transfer(&[8, 8, 8], Weaken::Released);
}
