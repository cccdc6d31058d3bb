//! The shared-memory ring under loom, which tries the interleavings with up to four preemptions
//! and the reorderings that the memory model allows, and fails on a data race.

use std::sync::atomic::Ordering::{self, Relaxed};

use allring_base::Signature;
use allring_transport::shm::ring::{
    ALIGNMENT, Area, BOUNCE_BUFFERS, BounceBuffers, Consumer, PayloadLocation, Producer, RingMemory,
};
use loom::cell::UnsafeCell;
use loom::sync::Arc;
use loom::sync::atomic::AtomicU32;
use loom::thread;

const CELLS: usize = 2;
const LINES: usize = 4;
const AREA: Area = Area { capacity: LINES * ALIGNMENT, gap: 0 };

#[derive(Clone, Copy, PartialEq)]
enum Weaken {
    Nothing,
    Stamp,
    Released,
}

struct Model {
    weaken: Weaken,
    stamps: [AtomicU32; CELLS],
    /// A count for each consumer.
    released: [AtomicU32; 2],
    headers: [UnsafeCell<(Signature, u32)>; CELLS],
    inline: [UnsafeCell<u64>; CELLS],
    lines: [UnsafeCell<u64>; LINES],
    /// Both directions share them.
    bounce_buffers: Arc<[[UnsafeCell<u64>; 2]; BOUNCE_BUFFERS]>,
}

impl Model {
    fn payload(&self, location: PayloadLocation, len: usize) -> &[UnsafeCell<u64>] {
        match location {
            PayloadLocation::Cell(cell) => &self.inline[cell..=cell],
            PayloadLocation::Area(offset) => {
                &self.lines[offset / ALIGNMENT..][..len.div_ceil(ALIGNMENT)]
            }
            PayloadLocation::BounceBuffer(bounce_buffer) => {
                &self.bounce_buffers[bounce_buffer][..len.div_ceil(ALIGNMENT)]
            }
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

/// A ring as its producer sees it, or else one of its `consumers`.
struct View<'a> {
    model: &'a Model,
    consumer: usize,
    consumers: usize,
}

impl Model {
    fn new(
        weaken: Weaken,
        bounce_buffers: Arc<[[UnsafeCell<u64>; 2]; BOUNCE_BUFFERS]>,
    ) -> Arc<Self> {
        let (stamps, released, headers, inline, lines) = Default::default();
        Arc::new(Self { weaken, stamps, released, headers, inline, lines, bounce_buffers })
    }

    fn view(&self, consumer: usize, consumers: usize) -> View<'_> {
        View { model: self, consumer, consumers }
    }
}

impl View<'_> {
    fn order(&self, weakened: Weaken, order: Ordering) -> Ordering {
        if self.model.weaken == weakened { Relaxed } else { order }
    }

    /// Sends message `sequence`, if there is room.
    fn send(
        &self,
        producer: &mut Producer<CELLS>,
        bounce_buffers: &mut BounceBuffers,
        (sequence, len): (usize, usize),
        multicasts: u32,
    ) -> bool {
        let Some(location) = producer.reserve(self, bounce_buffers, len) else { return false };
        let sequence = sequence as u64;
        self.model.payload(location, len).iter().for_each(|line| write(line, sequence));
        producer.commit(self, &Signature { sequence, ..Signature::default() }, len, multicasts);
        true
    }

    /// Receives a message, if there is one, and checks that it is the one that is due.
    fn receive(
        &self,
        consumer: &mut Consumer<CELLS>,
        bounce_buffers: &mut BounceBuffers,
        (sequence, len): (usize, usize),
    ) -> bool {
        let Some(header) = consumer.peek(self) else { return false };
        assert_eq!((header.signature.sequence, header.len), (sequence as u64, len), "out of order");
        let payload = self.model.payload(consumer.locate(&header), len);
        assert!(payload.iter().all(|line| read(line) == sequence as u64));
        consumer.release(self, bounce_buffers);
        true
    }
}

impl RingMemory for View<'_> {
    fn load_stamp(&self, cell: usize, order: Ordering) -> u32 {
        self.model.stamps[cell].load(order)
    }

    fn store_stamp(&self, cell: usize, stamp: u32, order: Ordering) {
        self.model.stamps[cell].store(stamp, self.order(Weaken::Stamp, order));
    }

    fn load_released(&self, order: Ordering) -> u32 {
        self.model.released[..self.consumers].iter().map(|count| count.load(order)).min().unwrap()
    }

    fn store_released(&self, count: u32, order: Ordering) {
        self.model.released[self.consumer].store(count, self.order(Weaken::Released, order));
    }

    fn read_header(&self, cell: usize) -> (Signature, u32) {
        read(&self.model.headers[cell])
    }

    fn write_header(&self, cell: usize, signature: &Signature, word: u32) {
        write(&self.model.headers[cell], (*signature, word));
    }
}

/// One end of a link.
struct LinkEnd {
    outgoing: Arc<Model>,
    incoming: Arc<Model>,
    producer: Producer<CELLS>,
    consumer: Consumer<CELLS>,
    bounce_buffers: BounceBuffers,
    /// The lengths of the messages that it sends, and of those that it receives.
    lengths: [&'static [usize]; 2],
    sent: usize,
    received: usize,
}

impl LinkEnd {
    /// Sends until the ring is full. A thread that spun instead would give loom endless interleavings.
    fn send(&mut self) {
        let memory = self.outgoing.view(0, 1);
        while let Some(&len) = self.lengths[0].get(self.sent)
            && memory.send(&mut self.producer, &mut self.bounce_buffers, (self.sent + 1, len), 0)
        {
            self.sent += 1;
        }
    }

    /// Receives and checks messages until the ring is empty.
    fn receive(&mut self) {
        let memory = self.incoming.view(0, 1);
        while let Some(&len) = self.lengths[1].get(self.received)
            && memory.receive(
                &mut self.consumer,
                &mut self.bounce_buffers,
                (self.received + 1, len),
            )
        {
            self.received += 1;
        }
    }

    fn take_turn(&mut self) {
        self.receive();
        self.send();
    }
}

/// `lengths` has what each end sends.
fn exchange(
    lengths: [&'static [usize]; 2],
    bounce_buffers: fn(usize) -> BounceBuffers,
    weaken: Weaken,
) {
    let mut model = loom::model::Builder::new();
    model.preemption_bound = Some(4);
    model.check(move || {
        let shared = Arc::default();
        let halves = [(); 2].map(|()| Model::new(weaken, Arc::clone(&shared)));
        let [mut one, mut other] = [0, 1].map(|side| LinkEnd {
            outgoing: Arc::clone(&halves[side]),
            incoming: Arc::clone(&halves[1 - side]),
            producer: Producer::new(AREA),
            consumer: Consumer::new(AREA),
            bounce_buffers: bounce_buffers(side),
            lengths: [lengths[side], lengths[1 - side]],
            sent: 0,
            received: 0,
        });
        let thread = thread::spawn(move || {
            one.send();
            one.take_turn();
            one
        });
        other.take_turn();
        // Wherever the race stopped, the rest must still get through.
        let mut one = thread.join().unwrap();
        for _ in lengths.concat() {
            one.take_turn();
            other.take_turn();
        }
        assert_eq!([other.received, one.received], lengths.map(<[usize]>::len));
    });
}

fn transfer(lengths: &'static [usize], weaken: Weaken) {
    exchange([lengths, &[]], |_| BounceBuffers::default(), weaken);
}

/// Each message's length, and whether it is a multicast. The others are for the first receiver alone.
type Messages = &'static [(usize, bool)];

/// One of a sender's two peers.
struct Receiver {
    number: usize,
    /// The multicast ring, and the link's.
    rings: [Arc<Model>; 2],
    consumers: [Consumer<CELLS>; 2],
    /// The numbers and lengths of the messages to come, last first.
    due: Vec<(usize, usize)>,
}

impl Receiver {
    fn receive(&mut self) {
        let views = [self.rings[0].view(self.number, 2), self.rings[1].view(0, 1)];
        while let Some(&due) = self.due.last()
            && let Some(is_multicast) =
                self.consumers[1].is_multicast_next(&views[1], &self.consumers[0], &views[0])
        {
            let ring = usize::from(!is_multicast);
            assert!(views[ring].receive(
                &mut self.consumers[ring],
                &mut BounceBuffers::default(),
                due
            ));
            self.due.pop();
        }
    }
}

fn multicast(messages: Messages, weaken: Weaken) {
    let mut model = loom::model::Builder::new();
    model.preemption_bound = Some(2);
    model.check(move || {
        let [shared, links @ ..] = [(); 3].map(|()| Model::new(weaken, Arc::default()));
        let threads = [0, 1].map(|number| {
            let numbered = messages.iter().enumerate().rev();
            let due = numbered.filter(|message| number == 0 || message.1.1);
            let mut receiver = Receiver {
                number,
                rings: [Arc::clone(&shared), Arc::clone(&links[number])],
                consumers: [AREA; 2].map(Consumer::new),
                due: due.map(|(index, message)| (index + 1, message.0)).collect(),
            };
            thread::spawn(move || (receiver.receive(), receiver).1)
        });
        let (mut producers, mut sent) = ([AREA; 2].map(Producer::<CELLS>::new), 0);
        let mut send = || {
            while let Some(&(len, is_multicast)) = messages.get(sent) {
                let (message, none) = ((sent + 1, len), &mut BounceBuffers::default());
                let multicasts = producers[0].sent();
                let had_room = match is_multicast {
                    true => shared.view(0, 2).send(&mut producers[0], none, message, 0),
                    false => links[0].view(0, 1).send(&mut producers[1], none, message, multicasts),
                };
                if !had_room {
                    break;
                }
                sent += 1;
            }
        };
        send();
        let mut receivers = threads.map(|thread| thread.join().unwrap());
        for _ in messages {
            send();
            receivers.iter_mut().for_each(Receiver::receive);
        }
        assert!(receivers.iter().all(|receiver| receiver.due.is_empty()));
    });
}

#[test]
fn a_multicast_is_not_overwritten_until_every_receiver_has_released_it() {
    multicast(&[(128, true), (128, true), (64, true), (8, true)], Weaken::Nothing);
}

#[test]
fn multicasts_and_other_messages_arrive_in_the_order_of_sending() {
    multicast(&[(8, false), (8, true), (64, false), (8, true)], Weaken::Nothing);
}

#[test]
#[should_panic(expected = "Causality violation")]
fn the_model_notices_a_multicast_whose_release_does_not_publish() {
    multicast(&[(8, true), (8, true), (8, true)], Weaken::Released);
}

#[test]
fn bounce_buffers_go_back_and_forth_without_a_race() {
    exchange([&[128, 64, 100, 64], &[64, 128, 64]], BounceBuffers::of_side, Weaken::Nothing);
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
