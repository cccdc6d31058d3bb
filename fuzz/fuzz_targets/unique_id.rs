//! The bytes of a unique id.
#![no_main]

use allring_control::Ticket;

libfuzzer_sys::fuzz_target!(|bytes: [u8; Ticket::BYTES]| {
    if let Ok(ticket) = Ticket::from_bytes(&bytes) {
        assert!(Ticket::from_bytes(&ticket.to_bytes()) == Ok(ticket));
    }
});
