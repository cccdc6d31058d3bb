//! The conformance suite over the built-in links.

mod gpu_suite;
mod suite;

use std::fs;
use std::io::ErrorKind;
use std::os::fd::AsFd;
use std::time::{Duration, Instant};

use allring_noise::{Cipher, KeyExchange};
use allring_transport::shm::ShmLink;
use allring_transport::{Direction, Helpers, Interest, Link, StripedLink, TcpLink, verbs};
use rustix::fs::{MemfdFlags, memfd_create};
use rustix::net::sockopt;
use suite::{LinkPair, conformance};

fn shm(limits: [usize; 2]) -> LinkPair {
    let memory = memfd_create("test", MemfdFlags::ALLOW_SEALING).unwrap();
    [0, 1]
        .map(|side| Box::new(ShmLink::open(memory.as_fd(), side == 0, limits[side]).unwrap()) as _)
}

/// Small kernel buffers make the link use its backlog.
fn tcp(limits: [usize; 2]) -> LinkPair {
    let [one, two] = suite::sockets();
    [(one, limits[0]), (two, limits[1])].map(|(socket, limit)| {
        sockopt::set_socket_send_buffer_size(&socket, 48 << 10).unwrap();
        Box::new(TcpLink::open(socket.into(), limit).unwrap()) as _
    })
}

fn ciphers() -> [Cipher; 2] {
    let (exchange, message) = KeyExchange::initiate(&[1; 32], &[]).unwrap();
    let (responder, reply) = KeyExchange::respond(&[1; 32], &[], &message).unwrap();
    [exchange.finish(&reply).unwrap(), responder]
}

fn encrypted(limits: [usize; 2]) -> LinkPair {
    let mut ends = ciphers().into_iter().zip(limits);
    suite::sockets().map(|socket| {
        let (cipher, limit) = ends.next().unwrap();
        sockopt::set_socket_send_buffer_size(&socket, 48 << 10).unwrap();
        Box::new(TcpLink::open(socket.into(), limit).unwrap().with_cipher(cipher)) as _
    })
}

/// One end has a helper for each further thread, and the other does all the work itself.
fn striped(limits: [usize; 2], streams: usize, threads: usize) -> LinkPair {
    let mut ends = [Vec::new(), Vec::new()];
    for (socket, side) in (0..streams).flat_map(|_| suite::sockets().into_iter().zip(0..)) {
        sockopt::set_socket_send_buffer_size(&socket, 16 << 10).unwrap();
        ends[side].push(TcpLink::open(socket.into(), limits[side]).unwrap());
    }
    [0, 1].map(|side| {
        let (streams, helpers) =
            (std::mem::take(&mut ends[side]), Helpers::new(side * (threads - 1)));
        Box::new(StripedLink::new(streams, limits[side], threads, helpers)) as _
    })
}

fn verbs(limits: [usize; 2]) -> LinkPair {
    suite::over(|| verbs::open().unwrap(), limits)
}

conformance!(shm, shm);
conformance!(tcp, tcp);
conformance!(encrypted, encrypted);
conformance!(streams, |limits| striped(limits, 3, 1));
conformance!(threads, |limits| striped(limits, 5, 4));
conformance!(
    #[ignore = "needs an RDMA device"]
    rdma,
    verbs
);

/// Ordinary memory stands in for the GPU's, since the device must be able to register it.
#[test]
#[ignore = "needs an RDMA device"]
fn large_messages_go_straight_between_slots() {
    gpu_suite::run(&verbs::open().unwrap(), false);
}

/// The progress thread can be left with an interest on which it never sleeps.
#[test]
fn watching_a_link_does_not_keep_its_memory_mapped() {
    let is_mapped = || fs::read_to_string("/proc/self/maps").unwrap().contains("memfd:watched");
    let memory = memfd_create("watched", MemfdFlags::ALLOW_SEALING).unwrap();
    let mut link = ShmLink::open(memory.as_fd(), true, suite::LIMIT).unwrap();
    let mut interest = Interest::default();
    link.watch(Direction::Receive, &mut interest);
    assert!(is_mapped());
    drop(link);
    assert!(!is_mapped());
    interest.sleep(Duration::ZERO);
}

/// A sleep also ends by itself, so the suite cannot tell whether a link woke it.
#[test]
#[ignore = "needs an RDMA device"]
fn a_sleep_on_verbs_ends_for_a_message_or_a_close_and_for_nothing_else() {
    const FULL_SLEEP: Duration = Duration::from_millis(9);
    let sleep_after = |link: &mut dyn Link, event: &mut dyn FnMut()| {
        let mut interest = Interest::default();
        link.watch(Direction::Receive, &mut interest);
        event();
        let start = Instant::now();
        interest.sleep(Duration::from_secs(60));
        start.elapsed()
    };
    let round = |_| {
        let [mut one, mut two] = suite::established(verbs, [suite::LIMIT; 2]);
        let message = sleep_after(&mut *two, &mut || suite::send_all(&mut *one, &[9]));
        suite::receive_all(&mut *two, &[9]);
        assert!(sleep_after(&mut *two, &mut || ()) >= FULL_SLEEP);
        let mut one = Some(one);
        message.max(sleep_after(&mut *two, &mut || one = None))
    };
    assert!((0..20).map(round).any(|sleep| sleep < FULL_SLEEP));
}

#[test]
#[ignore = "needs an RDMA device"]
fn a_set_up_of_verbs_fails_if_the_other_end_is_gone_or_unlike() {
    let end_of_set_up = |link: &mut dyn Link| {
        let establish = |link: &mut dyn Link| Ok(link.establish()?.then_some(()));
        suite::wait(link, Direction::Receive, establish).unwrap_err().kind()
    };
    let [mut one, mut two] = verbs([1000, 2000]);
    assert!(!two.establish().unwrap());
    assert_eq!(end_of_set_up(&mut *one), ErrorKind::InvalidData);

    let [mut one, two] = verbs([1000; 2]);
    drop(two);
    let gone = [ErrorKind::UnexpectedEof, ErrorKind::ConnectionReset, ErrorKind::BrokenPipe];
    assert!(gone.contains(&end_of_set_up(&mut *one)));
}

#[test]
fn damage_to_any_byte_of_a_tcp_message_is_an_error() {
    use std::io::{Read, Write};
    let link = |socket: std::net::TcpStream, cipher: Option<Cipher>| {
        cipher
            .into_iter()
            .fold(TcpLink::open(socket.into(), suite::LIMIT).unwrap(), TcpLink::with_cipher)
    };
    for encrypts in [false, true] {
        for damaged in 0.. {
            let ([sender, mut wire], mut bytes) = (suite::sockets(), Vec::new());
            let [sealing, opening] = ciphers().map(|cipher| encrypts.then_some(cipher));
            suite::send_all(&mut link(sender, sealing), &[100]);
            wire.set_nonblocking(false).and_then(|()| wire.read_to_end(&mut bytes)).unwrap();
            let [mut wire, receiver] = suite::sockets();
            let is_intact =
                bytes.get_mut(damaged).map(|byte| *byte ^= 1 << (damaged % 8)).is_none();
            wire.write_all(&bytes).unwrap();
            let outcome =
                suite::wait(&mut link(receiver, opening), Direction::Receive, |link| link.peek());
            let expected = if is_intact { Ok(100) } else { Err(ErrorKind::InvalidData) };
            let outcome = outcome.map(|message| message.len).map_err(|error| error.kind());
            assert_eq!(outcome, expected, "byte {damaged}");
            if is_intact {
                break;
            }
        }
    }
}
