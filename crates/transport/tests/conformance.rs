//! The conformance suite over the built-in links.

mod suite;

use std::os::fd::AsFd;

use allring_transport::shm::ShmLink;
use allring_transport::{TcpLink, verbs};
use rustix::fs::{MemfdFlags, memfd_create};
use rustix::net::sockopt;
use suite::{Pair, conformance};

fn shm(limits: [usize; 2]) -> Pair {
    let memory = memfd_create("test", MemfdFlags::ALLOW_SEALING).unwrap();
    [0, 1]
        .map(|side| Box::new(ShmLink::open(memory.as_fd(), side == 0, limits[side]).unwrap()) as _)
}

/// Small kernel buffers make the link use its backlog.
fn tcp(limits: [usize; 2]) -> Pair {
    let [one, two] = suite::sockets();
    [(one, limits[0]), (two, limits[1])].map(|(socket, limit)| {
        sockopt::set_socket_send_buffer_size(&socket, 48 << 10).unwrap();
        Box::new(TcpLink::open(socket.into(), limit).unwrap()) as _
    })
}

fn verbs(limits: [usize; 2]) -> Pair {
    suite::over(verbs::open().unwrap(), limits)
}

conformance!(shm, shm);
conformance!(tcp, tcp);
conformance!(
    #[ignore = "needs an RDMA device"]
    rdma,
    verbs
);
