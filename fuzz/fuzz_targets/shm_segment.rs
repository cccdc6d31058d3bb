//! Multicasts and references from a peer that overwrites words of the link or of the host's segment. Every payload that
//! arrives must be readable.
#![no_main]

use std::fs::File;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::fs::FileExt;

use allring_base::Signature;
use allring_os::{Mapping, shared_memory};
use allring_transport::Link;
use allring_transport::shm::{ArenaChannel, BufferRef, HostSegment, MulticastSender, ShmLink};
use arbitrary::Arbitrary;

const LIMIT: usize = 1000;

#[derive(Arbitrary, Debug)]
enum SegmentStep {
    Send { len: u16 },
    Multicast { len: u16 },
    SendReference { offset: u16, len: u16 },
    Flush,
    Receive,
    Overwrite { in_segment: bool, line: u8, word: u8, value: u32 },
}

/// Every arena that arrives is one page.
struct SmallArenas;

impl ArenaChannel for SmallArenas {
    fn send(&self, _: OwnedFd) {}

    fn receive(&self) -> Option<Option<Mapping>> {
        Some(Mapping::private(4096).ok())
    }
}

libfuzzer_sys::fuzz_target!(|steps: Vec<SegmentStep>| {
    let (payload, signature) = ([0u8; LIMIT], Signature::default());
    let files = [(); 2].map(|()| File::from(shared_memory().unwrap()));
    let [(mut sender, mut multicast), (mut receiver, _)] = [0, 1].map(|rank| {
        let mapping = HostSegment::create(files[1].as_fd(), 2, LIMIT).unwrap();
        let multicast = MulticastSender::new(HostSegment::join(mapping, rank, 2, LIMIT).unwrap());
        let mut link = ShmLink::open(files[0].as_fd(), rank == 0, LIMIT).unwrap();
        link.receive_multicasts(multicast.segment(), 1 - rank);
        // A pull would read from whichever process a damaged pid means.
        link.allow_references(Box::new(SmallArenas), false).unwrap();
        (link, multicast)
    });
    let within_limit = |len: u16| usize::from(len) % (LIMIT + 1);
    for step in steps {
        match step {
            SegmentStep::Send { len }
                if matches!(sender.reserve(within_limit(len)), Ok(Some(_))) =>
            {
                sender.commit(&signature, within_limit(len)).unwrap()
            }
            SegmentStep::Multicast { len } if multicast.reserve(within_limit(len)).is_some() => {
                multicast.commit(&signature, within_limit(len))
            }
            SegmentStep::SendReference { offset, len }
                if matches!(sender.reserve(0), Ok(Some(_))) =>
            {
                let reference = BufferRef::Mapped(offset.into());
                // SAFETY: the payload outlives the link.
                unsafe {
                    sender.send_reference(
                        &signature,
                        reference,
                        payload.as_ptr(),
                        within_limit(len),
                    )
                }
            }
            SegmentStep::Flush => drop(sender.flush()),
            SegmentStep::Receive => {
                if let Ok(Some(message)) = receiver.peek() {
                    assert!(message.len <= LIMIT);
                    // SAFETY: the message has not been released.
                    let bytes = unsafe { std::slice::from_raw_parts(message.payload, message.len) };
                    std::hint::black_box(bytes.to_vec());
                    receiver.release();
                }
            }
            // The sender's half of the link starts with its cells and flags.
            SegmentStep::Overwrite { in_segment, line, word, value } => {
                let offset = u64::from(line % 80) * 64 + u64::from(word % 16) * 4;
                files[usize::from(in_segment)].write_all_at(&value.to_ne_bytes(), offset).unwrap();
            }
            _ => {}
        }
    }
});
