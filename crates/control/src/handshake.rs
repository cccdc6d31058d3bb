//! Mutual challenge-response authentication: both ends prove that they hold the secret, without revealing it.
//!
//! The acceptor sends a challenge, the initiator a hello with its proof, and the acceptor a welcome with its own.
//! Each proof covers both nonces. The first two frames start with a preamble of the magic and the version, and
//! will in every version.
//!
//! An initiator that wants encryption puts the first message of a key exchange in its hello, and the reply comes in the
//! welcome. The proofs cover both, so nobody without the secret can remove them.

use std::io;

use allring_noise::{Cipher, KeyExchange};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

pub use crate::secret::Secret;
use crate::wire::{MAGIC, Purpose, VERSION, Verdict, decode, encode, malformed, version_conflict};

/// The largest frame that an unauthenticated peer may send.
pub const FRAME_LIMIT: usize = 256;

type Nonce = [u8; 16];

#[derive(Serialize, Deserialize)]
struct Hello {
    nonce: Nonce,
    purpose: Purpose,
    key_exchange: Option<Vec<u8>>,
    proof: [u8; 32],
}

#[derive(Serialize, Deserialize)]
struct Welcome {
    verdict: Verdict,
    key_exchange: Option<Vec<u8>>,
    proof: [u8; 32],
}

fn with_preamble(value: &impl Serialize) -> Vec<u8> {
    [&MAGIC[..], &VERSION.to_le_bytes(), &encode(value)].concat()
}

/// The initiator's reply to a challenge of another version, so that the acceptor can report ours.
pub(crate) fn preamble() -> Vec<u8> {
    with_preamble(&())
}

fn read_with_preamble<T: DeserializeOwned>(frame: &[u8]) -> io::Result<T> {
    match frame.strip_prefix(&MAGIC).and_then(<[u8]>::split_first_chunk) {
        Some((&version, rest)) if version == VERSION.to_le_bytes() => decode(rest),
        Some((&version, _)) => Err(io::Error::new(
            io::ErrorKind::Unsupported,
            format!("it {}", version_conflict(u16::from_le_bytes(version))),
        )),
        None => Err(malformed("it does not speak the allring protocol")),
    }
}

fn wrong_secret() -> io::Error {
    io::Error::new(
        io::ErrorKind::PermissionDenied,
        "it has another secret (unique id or ALLRING_JOB_KEY)",
    )
}

/// The pre-shared key and the prologue of a connection's key exchange.
fn key_exchange_inputs(
    secret: Secret,
    nonces: [Nonce; 2],
    purpose: Purpose,
) -> ([u8; 32], Vec<u8>) {
    (secret.derive(&[b"encryption"]).0, encode(&(nonces, purpose)))
}

pub struct Acceptor {
    secret: Secret,
    ours: Nonce,
    theirs: Nonce,
    key_exchange: Option<Vec<u8>>,
    /// For all that follows the welcome, if the hello asked for encryption.
    pub cipher: Option<Cipher>,
}

impl Acceptor {
    /// Also returns the challenge.
    pub fn new(secret: Secret, nonce: Nonce) -> (Self, Vec<u8>) {
        let (theirs, key_exchange, cipher) = Default::default();
        (Self { secret, ours: nonce, theirs, key_exchange, cipher }, with_preamble(&nonce))
    }

    pub fn read_hello(&mut self, frame: &[u8]) -> io::Result<Purpose> {
        let Hello { nonce, purpose, key_exchange, proof } = read_with_preamble(frame)?;
        self.theirs = nonce;
        let said = encode(&(purpose, &key_exchange));
        if !self.secret.verify(&[b"hello", &self.ours, &nonce, &said], &proof) {
            return Err(wrong_secret());
        }
        if let Some(message) = key_exchange {
            let (key, prologue) = key_exchange_inputs(self.secret, [self.ours, nonce], purpose);
            let (cipher, reply) = KeyExchange::respond(&key, &prologue, &message)?;
            (self.cipher, self.key_exchange) = (Some(cipher), Some(reply));
        }
        Ok(purpose)
    }

    pub fn welcome(&self, verdict: Verdict) -> Vec<u8> {
        let key_exchange = self.key_exchange.clone();
        let said = encode(&(verdict, &key_exchange));
        let proof = self.secret.sign(&[b"welcome", &self.ours, &self.theirs, &said]);
        encode(&Welcome { verdict, key_exchange, proof })
    }

    /// Tells an initiator that its proof was wrong, and nothing about the secret.
    pub fn refusal() -> Vec<u8> {
        encode(&Welcome { verdict: Verdict::Closed, key_exchange: None, proof: [0; 32] })
    }
}

pub struct Initiator {
    secret: Secret,
    ours: Nonce,
    theirs: Option<Nonce>,
    purpose: Purpose,
    encrypts: bool,
    key_exchange: Option<KeyExchange>,
    /// For all that follows the welcome, if it encrypts.
    pub cipher: Option<Cipher>,
}

pub enum InitiatorStep {
    Send(Vec<u8>),
    Done(Verdict),
}

impl Initiator {
    pub fn new(secret: Secret, nonce: Nonce, purpose: Purpose) -> Self {
        let (theirs, encrypts, key_exchange, cipher) = Default::default();
        Self { secret, ours: nonce, theirs, purpose, encrypts, key_exchange, cipher }
    }

    #[must_use]
    pub fn encrypting(self, encrypts: bool) -> Self {
        Self { encrypts, ..self }
    }

    pub fn read(&mut self, frame: &[u8]) -> io::Result<InitiatorStep> {
        let Some(theirs) = self.theirs else {
            return self.hello(read_with_preamble(frame)?).map(InitiatorStep::Send);
        };
        let Welcome { verdict, key_exchange, proof } = decode(frame)?;
        let said = encode(&(verdict, &key_exchange));
        if !self.secret.verify(&[b"welcome", &theirs, &self.ours, &said], &proof) {
            return Err(wrong_secret());
        }
        let finish = |exchange: KeyExchange| exchange.finish(&key_exchange.unwrap_or_default());
        self.cipher = self.key_exchange.take().map(finish).transpose()?;
        Ok(InitiatorStep::Done(verdict))
    }

    fn hello(&mut self, theirs: Nonce) -> io::Result<Vec<u8>> {
        let Self { secret, ours: nonce, purpose, .. } = *self;
        let initiate = || {
            let (key, prologue) = key_exchange_inputs(secret, [theirs, nonce], purpose);
            KeyExchange::initiate(&key, &prologue)
        };
        let (exchange, key_exchange) = self.encrypts.then(initiate).transpose()?.unzip();
        (self.theirs, self.key_exchange) = (Some(theirs), exchange);
        let proof = secret.sign(&[b"hello", &theirs, &nonce, &encode(&(purpose, &key_exchange))]);
        Ok(with_preamble(&Hello { nonce, purpose, key_exchange, proof }))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const SECRET: Secret = Secret([7; 32]);

    fn hello(secret: Secret, challenge: &[u8]) -> (Initiator, Vec<u8>) {
        let mut initiator = Initiator::new(secret, [2; 16], Purpose::Rendezvous);
        let Ok(InitiatorStep::Send(hello)) = initiator.read(challenge) else { panic!("no hello") };
        (initiator, hello)
    }

    #[test]
    fn holders_of_the_secret_accept_each_other() {
        let (mut acceptor, challenge) = Acceptor::new(SECRET, [1; 16]);
        let (mut initiator, hello) = hello(SECRET, &challenge);
        assert_eq!(acceptor.read_hello(&hello).unwrap(), Purpose::Rendezvous);
        let welcome = acceptor.welcome(Verdict::Granted);
        assert!(matches!(initiator.read(&welcome), Ok(InitiatorStep::Done(Verdict::Granted))));
    }

    #[test]
    fn another_secret_is_refused_in_both_directions() {
        let (mut acceptor, challenge) = Acceptor::new(Secret([8; 32]), [1; 16]);
        let (mut initiator, hello) = hello(SECRET, &challenge);
        assert!(acceptor.read_hello(&hello).is_err());
        assert!(initiator.read(&acceptor.welcome(Verdict::Granted)).is_err());
    }

    #[test]
    fn a_replayed_hello_is_refused() {
        let (_, recorded) = hello(SECRET, &Acceptor::new(SECRET, [1; 16]).1);
        assert!(Acceptor::new(SECRET, [3; 16]).0.read_hello(&recorded).is_err());
    }

    #[test]
    fn encryption_cannot_be_stripped_from_a_hello() {
        let (mut acceptor, challenge) = Acceptor::new(SECRET, [1; 16]);
        let mut initiator = Initiator::new(SECRET, [2; 16], Purpose::Rendezvous).encrypting(true);
        let Ok(InitiatorStep::Send(hello)) = initiator.read(&challenge) else { panic!("no hello") };
        let stripped = Hello { key_exchange: None, ..read_with_preamble(&hello).unwrap() };
        assert!(acceptor.read_hello(&with_preamble(&stripped)).is_err());
        acceptor.read_hello(&hello).unwrap();
        initiator.read(&acceptor.welcome(Verdict::Granted)).unwrap();
        assert!(acceptor.cipher.is_some() && initiator.cipher.is_some());
    }

    #[test]
    fn another_version_is_named() {
        let mut challenge = Acceptor::new(SECRET, [1; 16]).1;
        challenge[MAGIC.len()] = 99;
        let error =
            Initiator::new(SECRET, [2; 16], Purpose::Rendezvous).read(&challenge).err().unwrap();
        assert!(error.to_string().contains("version 99"), "{error}");
    }
}
