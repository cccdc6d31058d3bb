//! Encrypts a connection with the Noise protocol, as `snow` implements it. Both ends hold a pre-shared key, which
//! authenticates them, and make ephemeral keys, which give forward secrecy. No I/O.

use std::io;

use snow::{Builder, HandshakeState, TransportState};

const PROTOCOL: &str = "Noise_NNpsk0_25519_AESGCM_SHA256";
const TAG: usize = 16;
const MAX_RECORD: usize = 65_535;
const MAX_PLAINTEXT: usize = MAX_RECORD - TAG;
/// A public key and a tag.
const HANDSHAKE_MESSAGE: usize = 32 + TAG;

fn rejected(_: snow::Error) -> io::Error {
    let text = "a message was changed on its way (it failed authentication)";
    io::Error::new(io::ErrorKind::InvalidData, text)
}

fn failed(error: snow::Error) -> io::Error {
    io::Error::other(format!("encryption failed: {error}"))
}

fn builder<'a>(key: &'a [u8; 32], prologue: &'a [u8]) -> Result<Builder<'a>, snow::Error> {
    Builder::new(PROTOCOL.parse()?).psk(0, key)?.prologue(prologue)
}

fn write_handshake(state: &mut HandshakeState) -> io::Result<Vec<u8>> {
    let mut message = vec![0; HANDSHAKE_MESSAGE];
    state.write_message(&[], &mut message).map_err(failed).map(|_| message)
}

/// The initiator's state, between its message and the reply.
pub struct KeyExchange(Box<HandshakeState>);

impl KeyExchange {
    /// Also returns the first message. The exchange succeeds only if both ends have the same `prologue`.
    pub fn initiate(key: &[u8; 32], prologue: &[u8]) -> io::Result<(Self, Vec<u8>)> {
        let mut state =
            builder(key, prologue).and_then(Builder::build_initiator).map_err(failed)?;
        let message = write_handshake(&mut state)?;
        Ok((Self(Box::new(state)), message))
    }

    /// The other end's whole part. Also returns the reply.
    pub fn respond(
        key: &[u8; 32],
        prologue: &[u8],
        message: &[u8],
    ) -> io::Result<(Cipher, Vec<u8>)> {
        let mut state =
            builder(key, prologue).and_then(Builder::build_responder).map_err(failed)?;
        state.read_message(message, &mut []).map_err(rejected)?;
        let reply = write_handshake(&mut state)?;
        Ok((Cipher::after(state)?, reply))
    }

    pub fn finish(mut self, reply: &[u8]) -> io::Result<Cipher> {
        self.0.read_message(reply, &mut []).map_err(rejected)?;
        Cipher::after(*self.0)
    }
}

/// One end's keys. The other end must open its messages in the order in which they were sealed.
///
/// A message is cut into records, of which only the last is short, so that nobody can split or join messages.
pub struct Cipher(Box<TransportState>);

impl Cipher {
    fn after(handshake: HandshakeState) -> io::Result<Self> {
        Ok(Self(Box::new(handshake.into_transport_mode().map_err(failed)?)))
    }

    pub const fn sealed_len(len: usize) -> usize {
        len + (len / MAX_PLAINTEXT + 1) * TAG
    }

    /// `sealed` must have the [length](Self::sealed_len) for `plain`.
    pub fn seal(&mut self, plain: &[u8], sealed: &mut [u8]) -> io::Result<()> {
        let parts = plain.chunks(MAX_PLAINTEXT).chain([&[][..]]);
        for (record, part) in sealed.chunks_mut(MAX_RECORD).zip(parts) {
            self.0.write_message(part, record).map_err(failed)?;
        }
        Ok(())
    }

    /// Returns the message's length. `plain` must be as long as `sealed`.
    pub fn open(&mut self, sealed: &[u8], plain: &mut [u8]) -> io::Result<usize> {
        if sealed.len().is_multiple_of(MAX_RECORD) {
            return Err(rejected(snow::Error::Input));
        }
        sealed.chunks(MAX_RECORD).try_fold(0, |len, record| {
            Ok(len + self.0.read_message(record, &mut plain[len..]).map_err(rejected)?)
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn pair() -> [Cipher; 2] {
        let (exchange, message) = KeyExchange::initiate(&[1; 32], b"job").unwrap();
        let (responder, reply) = KeyExchange::respond(&[1; 32], b"job", &message).unwrap();
        [exchange.finish(&reply).unwrap(), responder]
    }

    fn seal(cipher: &mut Cipher, plain: &[u8]) -> Vec<u8> {
        let mut sealed = vec![0; Cipher::sealed_len(plain.len())];
        cipher.seal(plain, &mut sealed).map(|()| sealed).unwrap()
    }

    fn open(cipher: &mut Cipher, sealed: &[u8]) -> Option<Vec<u8>> {
        let mut plain = vec![0; sealed.len()];
        cipher.open(sealed, &mut plain).ok().map(|len| plain[..len].to_vec())
    }

    #[test]
    fn messages_of_any_length_arrive() {
        let [mut one, mut other] = pair();
        for len in [0, 1, MAX_PLAINTEXT - 1, MAX_PLAINTEXT, MAX_PLAINTEXT + 1, 3 * MAX_PLAINTEXT] {
            let plain: Vec<_> = (0..len).map(|index| (index % 251) as u8).collect();
            assert_eq!(open(&mut other, &seal(&mut one, &plain)), Some(plain));
            std::mem::swap(&mut one, &mut other);
        }
    }

    #[test]
    fn another_key_or_prologue_is_refused() {
        let (_, message) = KeyExchange::initiate(&[1; 32], b"job").unwrap();
        assert!(KeyExchange::respond(&[2; 32], b"job", &message).is_err());
        assert!(KeyExchange::respond(&[1; 32], b"other", &message).is_err());
    }

    #[test]
    fn a_message_that_is_cut_replayed_or_from_another_connection_is_refused() {
        let [mut sender, mut receiver] = pair();
        let long = seal(&mut sender, &[7; 2 * MAX_PLAINTEXT]);
        assert_eq!(open(&mut pair()[1], &long), None);
        assert_eq!(open(&mut receiver, &long[..MAX_RECORD]), None);
        assert!(open(&mut receiver, &long).is_some());
        assert_eq!(open(&mut receiver, &long), None);
    }
}
