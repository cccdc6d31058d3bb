//! Both sides of the handshake. Neither may accept a peer that lacks the secret.
#![no_main]

use allring_control::handshake::{Acceptor, Dialled, Dialler};
use allring_control::wire::Purpose;
use allring_fuzz::{SECRET, pieces};

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let (mut acceptor, challenge) = Acceptor::new(SECRET, [1; 16]);
    assert!(acceptor.read_hello(bytes).is_err());

    let new_dialler = || Dialler::new(SECRET, [2; 16], Purpose::Rendezvous);
    let mut challenged = new_dialler();
    challenged.read(&challenge).unwrap();
    assert!(challenged.read(bytes).is_err());

    let mut dialler = new_dialler();
    assert!(pieces(bytes).all(|frame| !matches!(dialler.read(frame), Ok(Dialled::Done(_)))));
});
