//! Stands between workers and an aggregator, and decides the fate of each packet.
//!
//! An aggregator knows a worker by its connection's address and the port that it names. So the proxy comes from a
//! loopback address of its own, and relays each worker's packets from the same port there.

use std::io::{self, ErrorKind};
use std::net::{Ipv4Addr, Shutdown, SocketAddr, TcpListener, TcpStream, UdpSocket};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU8};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use allring_switch::packet::Packet;
use rustix::net::{self, AddressFamily, SocketFlags, SocketType};

/// A packet's way. Workers are numbered in the order of their first packets.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Way {
    From(usize),
    To(usize),
}

/// For each copy to deliver, how many of the proxy's rounds to hold it for.
pub(crate) type Fate = Vec<usize>;

pub(crate) fn passes_if(condition: bool) -> Fate {
    vec![0; condition.into()]
}

pub(crate) struct Proxy {
    pub address: SocketAddr,
    ended: Arc<AtomicBool>,
    thread: Option<JoinHandle<()>>,
}

impl Proxy {
    pub(crate) fn start(
        aggregator: SocketAddr,
        mut judge: impl FnMut(Way, Packet<'_>) -> Fate + Send + 'static,
    ) -> Self {
        static MADE: AtomicU8 = AtomicU8::new(0);
        let [high, low] = aggregator.port().to_be_bytes();
        let source = Ipv4Addr::new(127, high, low, 1 + MADE.fetch_add(1, Relaxed));
        let on_one_port = |_| {
            let listener = TcpListener::bind("127.0.0.1:0").unwrap();
            Some((udp(listener.local_addr().unwrap()).ok()?, listener))
        };
        let (front, listener) = (0..100).find_map(on_one_port).unwrap();
        listener.set_nonblocking(true).unwrap();
        let (address, ended) = (listener.local_addr().unwrap(), Arc::<AtomicBool>::default());
        let mut relay = Relay { aggregator, source, front, workers: Vec::new(), held: Vec::new() };
        let is_ended = Arc::clone(&ended);
        let thread = thread::spawn(move || {
            while !is_ended.load(Relaxed) {
                if let Ok((worker, _)) = listener.accept() {
                    splice(worker, source, aggregator).unwrap();
                }
                if !relay.round(&mut judge) {
                    thread::sleep(Duration::from_micros(200));
                }
            }
        });
        Self { address, ended, thread: Some(thread) }
    }
}

impl Drop for Proxy {
    fn drop(&mut self) {
        self.ended.store(true, Relaxed);
        self.thread.take().map(JoinHandle::join);
    }
}

fn udp(address: SocketAddr) -> io::Result<UdpSocket> {
    let socket = UdpSocket::bind(address)?;
    net::sockopt::set_socket_recv_buffer_size(&socket, 8 << 20)?;
    socket.set_nonblocking(true).map(|()| socket)
}

/// Copies both ways until either end closes.
fn splice(worker: TcpStream, source: Ipv4Addr, aggregator: SocketAddr) -> io::Result<()> {
    let socket =
        net::socket_with(AddressFamily::INET, SocketType::STREAM, SocketFlags::CLOEXEC, None)?;
    net::bind(&socket, &SocketAddr::from((source, 0)))?;
    net::connect(&socket, &aggregator)?;
    let onward = TcpStream::from(socket);
    for (mut from, mut to) in [(worker.try_clone()?, onward.try_clone()?), (onward, worker)] {
        thread::spawn(move || (io::copy(&mut from, &mut to), to.shutdown(Shutdown::Both)));
    }
    Ok(())
}

struct Relay {
    aggregator: SocketAddr,
    source: Ipv4Addr,
    front: UdpSocket,
    /// Each worker's address, and the socket that stands for it.
    workers: Vec<(SocketAddr, UdpSocket)>,
    held: Vec<(usize, Way, Vec<u8>)>,
}

impl Relay {
    /// Takes a packet from each socket, and sends those that are due. Returns whether any came.
    fn round(&mut self, judge: &mut impl FnMut(Way, Packet<'_>) -> Fate) -> bool {
        let (mut room, mut arrivals) = ([0; 9000], Vec::new());
        match self.front.recv_from(&mut room) {
            Ok((len, from)) => {
                arrivals.push((Way::From(self.worker_at(from)), room[..len].to_vec()))
            }
            Err(error) => assert_eq!(error.kind(), ErrorKind::WouldBlock),
        }
        for (worker, (_, socket)) in self.workers.iter().enumerate() {
            arrivals
                .extend(socket.recv(&mut room).map(|len| (Way::To(worker), room[..len].to_vec())));
        }
        for (way, bytes) in &arrivals {
            let fate = judge(*way, Packet::parse(bytes).unwrap());
            self.held.extend(fate.into_iter().map(|rounds| (rounds + 1, *way, bytes.clone())));
        }
        self.held.iter_mut().for_each(|held| held.0 -= 1);
        for (_, way, bytes) in self.held.extract_if(.., |held| held.0 == 0) {
            // A failure is one more loss.
            let _ = match way {
                Way::From(worker) => self.workers[worker].1.send_to(&bytes, self.aggregator),
                Way::To(worker) => self.front.send_to(&bytes, self.workers[worker].0),
            };
        }
        !arrivals.is_empty()
    }

    fn worker_at(&mut self, address: SocketAddr) -> usize {
        self.workers.iter().position(|worker| worker.0 == address).unwrap_or_else(|| {
            self.workers.push((address, udp((self.source, address.port()).into()).unwrap()));
            self.workers.len() - 1
        })
    }
}
