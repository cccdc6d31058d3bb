//! What every link must do.

use std::io::{self, ErrorKind};
use std::net::{TcpListener, TcpStream};
use std::os::fd::AsFd;
use std::time::{Duration, Instant};

use allring_oracle::Rng;
use allring_plan::{Signature, WINDOW};
use allring_transport::shm::ShmLink;
use allring_transport::{Backoff, Direction, Interest, Link, TcpLink};
use rustix::fs::{MemfdFlags, memfd_create};
use rustix::net::sockopt;

const LIMIT: usize = 40_000;

type Pair = [Box<dyn Link>; 2];

fn shm(limits: [usize; 2]) -> Pair {
    let memory = memfd_create("test", MemfdFlags::ALLOW_SEALING).unwrap();
    [0, 1]
        .map(|side| Box::new(ShmLink::open(memory.as_fd(), side == 0, limits[side]).unwrap()) as _)
}

/// Small kernel buffers make the link use its backlog.
fn tcp(limits: [usize; 2]) -> Pair {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let dialled = TcpStream::connect(listener.local_addr().unwrap()).unwrap();
    [(dialled, limits[0]), (listener.accept().unwrap().0, limits[1])].map(|(socket, limit)| {
        sockopt::set_socket_send_buffer_size(&socket, 48 << 10).unwrap();
        Box::new(TcpLink::open(socket.into(), limit).unwrap()) as _
    })
}

fn wait<T>(
    link: &mut dyn Link,
    direction: Direction,
    mut attempt: impl FnMut(&mut dyn Link) -> io::Result<Option<T>>,
) -> io::Result<T> {
    let mut backoff = Backoff::new(true);
    loop {
        let mut interest = Interest::default();
        let sleepy = !backoff.pause();
        if sleepy {
            link.watch(direction, &mut interest);
        }
        match attempt(link)? {
            Some(value) => return Ok(value),
            None if sleepy => interest.sleep(backoff.waited()),
            None => {}
        }
        assert!(backoff.waited() < Duration::from_secs(60), "the link is stuck");
    }
}

fn message(sequence: u64, len: usize) -> (Signature, Vec<u8>) {
    let signature = Signature { sequence, count: !sequence, kind: 7, detail: len as u32 };
    (signature, (0..len as u64).map(|index| Rng::at(sequence, index) as u8).collect())
}

/// Odd messages are written in place, and even ones sent from outside.
fn try_send(link: &mut dyn Link, sequence: u64, len: usize) -> io::Result<Option<()>> {
    let Some(room) = link.reserve(len)? else { return Ok(None) };
    let (signature, payload) = message(sequence, len);
    // SAFETY: the room and the payload both have `len` bytes.
    unsafe {
        if sequence.is_multiple_of(2) {
            return link.send(&signature, payload.as_ptr(), len).map(Some);
        }
        room.copy_from(payload.as_ptr(), len);
    }
    link.commit(&signature, len).map(Some)
}

fn send_all(link: &mut dyn Link, lengths: &[usize]) {
    for (sequence, &len) in (0..).zip(lengths) {
        wait(link, Direction::Send, |link| try_send(link, sequence, len)).unwrap();
    }
    wait(link, Direction::Send, |link| Ok(link.flush()?.then_some(()))).unwrap();
}

fn receive_all(link: &mut dyn Link, lengths: &[usize]) {
    for (sequence, &len) in (0..).zip(lengths) {
        wait(link, Direction::Receive, |link| link.peek()).unwrap();
        let got = link.peek().unwrap().expect("a message stays until it is released");
        // SAFETY: the message has not been released.
        let payload = unsafe { std::slice::from_raw_parts(got.payload, got.len) };
        assert!((got.signature, payload.to_vec()) == message(sequence, len), "message {sequence}");
        link.release();
    }
}

fn random_lengths(seed: u64, count: usize) -> Vec<usize> {
    let mut rng = Rng::new(seed);
    let mut length = |_| {
        let bound = rng.pick(&[1, 40, 5000, LIMIT]);
        let random = rng.below(bound);
        rng.pick(&[random, random, random, LIMIT])
    };
    (0..count).map(&mut length).collect()
}

macro_rules! conformance {
    ($pair:ident) => {
        mod $pair {
            use super::*;

            #[test]
            fn messages_arrive_whole_and_in_order_both_ways() {
                let [mut one, mut two] = $pair([LIMIT; 2]);
                let (there, back) = (random_lengths(1, 3000), random_lengths(2, 3000));
                std::thread::scope(|scope| {
                    scope.spawn(|| (send_all(&mut *one, &there), receive_all(&mut *one, &back)));
                    receive_all(&mut *two, &there);
                    send_all(&mut *two, &back);
                });
            }

            #[test]
            fn a_window_fits_at_any_position_without_the_receiver() {
                let [mut one, mut two] = $pair([LIMIT; 2]);
                for len in random_lengths(3, 50) {
                    let mut lengths = [LIMIT; WINDOW];
                    lengths[0] = len;
                    for (sequence, len) in (0..).zip(lengths) {
                        assert!(try_send(&mut *one, sequence, len).unwrap().is_some());
                    }
                    std::thread::scope(|scope| {
                        scope.spawn(|| send_all(&mut *one, &[]));
                        receive_all(&mut *two, &lengths);
                    });
                }
            }

            #[test]
            fn a_sender_is_held_back_and_fails_once_the_receiver_is_gone() {
                let [mut one, two] = $pair([LIMIT; 2]);
                assert!((0..1000).any(|n| try_send(&mut *one, n, LIMIT).unwrap().is_none()));
                drop(two);
                let refill = |link: &mut dyn Link| try_send(link, 0, LIMIT).map(|_| None::<()>);
                assert!(wait(&mut *one, Direction::Send, refill).is_err());
            }

            #[test]
            fn what_was_sent_before_a_close_is_delivered() {
                let [mut one, mut two] = $pair([LIMIT; 2]);
                send_all(&mut *one, &[5, 0, 3000]);
                drop(one);
                receive_all(&mut *two, &[5, 0, 3000]);
                let end = wait(&mut *two, Direction::Receive, |link| link.peek());
                assert_eq!(end.unwrap_err().kind(), ErrorKind::UnexpectedEof);
            }

            #[test]
            fn lengths_past_the_limit_are_refused() {
                let [mut one, mut two] = $pair([1024, 1023]);
                assert!(one.reserve(1025).is_err());
                send_all(&mut *one, &[1024]);
                let refused = wait(&mut *two, Direction::Receive, |link| link.peek());
                assert_eq!(refused.unwrap_err().kind(), ErrorKind::InvalidData);
            }

            #[test]
            fn a_sleeping_receiver_gets_a_late_message() {
                let [mut one, mut two] = $pair([LIMIT; 2]);
                let (start, delay) = (Instant::now(), Duration::from_millis(50));
                std::thread::scope(|scope| {
                    scope.spawn(|| (std::thread::sleep(delay), send_all(&mut *one, &[9])));
                    receive_all(&mut *two, &[9]);
                    assert!(start.elapsed() >= delay);
                });
            }
        }
    };
}

conformance!(shm);
conformance!(tcp);
