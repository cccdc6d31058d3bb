//! Frames to a joining rank, from a rendezvous that holds the secret. The rank goes no further than the roster,
//! so it never connects to an address that the fuzzer made up.
#![no_main]

use std::net::Shutdown;
use std::time::Duration;

use allring_control::BootstrapParams;
use allring_control::bootstrap::Root;
use allring_control::handshake::Secret;
use allring_control::secret::JobKey;
use allring_fuzz::{FramedSocket, listener_address, pieces};

fn serve(replies: &[u8]) -> FramedSocket {
    let mut socket = FramedSocket::accept(Secret::from_passphrase("key"), || ());
    let _ = pieces(replies).try_for_each(|reply| socket.send(reply));
    let _ = socket.0.shutdown(Shutdown::Write);
    socket
}

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let root = Root::Fixed(listener_address().to_string().parse().unwrap());
    let key = JobKey::parse(Some("key"));
    let params = BootstrapParams::new(&root, &key, 1, 2, Duration::MAX);
    std::thread::scope(|threads| {
        let server = threads.spawn(|| serve(bytes));
        assert!(
            params
                .bootstrap()
                .ok()
                .is_none_or(|bootstrap_result| bootstrap_result.peer_infos.len() == 2)
        );
        server.join().unwrap();
    });
});
