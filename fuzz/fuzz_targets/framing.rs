//! A stream of control frames that arrives in pieces. The frames read must be the ones in the stream.
#![no_main]

use std::io::{ErrorKind, Write};
use std::os::unix::net::UnixStream;

use allring_control::fuzzing::FrameReader;
use allring_control::handshake::FRAME_LIMIT;
use allring_fuzz::pieces;

libfuzzer_sys::fuzz_target!(|input: (bool, &[u8])| {
    let ((trusted, bytes), (mut peer, ours)) = (input, UnixStream::pair().unwrap());
    let (mut reader, mut unread) = (FrameReader::new(ours.into(), trusted).unwrap(), Vec::new());
    for piece in pieces(bytes) {
        peer.write_all(piece).unwrap();
        unread.extend(piece);
        while let Some(outcome) = reader.receive().transpose() {
            let len = u32::from_le_bytes(*unread.first_chunk().unwrap()) as usize;
            match outcome {
                Ok(frame) => {
                    assert!(trusted || len <= FRAME_LIMIT);
                    assert!(unread.drain(..4 + len).skip(4).eq(frame));
                }
                Err(error) => {
                    return assert!(error.kind() == ErrorKind::InvalidData && len > FRAME_LIMIT);
                }
            }
        }
    }
    drop(peer);
    assert!(reader.receive().is_err());
});
