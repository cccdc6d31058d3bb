//! The job's secret, and what is derived from it.

use std::io;

use hmac::{Hmac, KeyInit, Mac};
use sha2::{Digest, Sha256};

pub fn random<const N: usize>() -> io::Result<[u8; N]> {
    let mut bytes = [0; N];
    getrandom::fill(&mut bytes)?;
    Ok(bytes)
}

/// A hash that is the same on every machine and in every build.
pub fn fingerprint(parts: &[&[u8]]) -> u64 {
    let mut hash = Sha256::new();
    for part in parts {
        hash.update((part.len() as u64).to_le_bytes());
        hash.update(part);
    }
    hash.finalize().iter().take(8).fold(0, |word, &byte| word << 8 | u64::from(byte))
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Secret(pub [u8; 32]);

impl Secret {
    pub fn from_passphrase(text: &str) -> Self {
        Self([0; 32]).derive(&[b"job key", text.as_bytes()])
    }

    fn mac(&self, parts: &[&[u8]]) -> Hmac<Sha256> {
        // HMAC pads its key with zeros to a block anyway.
        let mut key = [0; 64];
        key[..32].copy_from_slice(&self.0);
        let mut mac = <Hmac<Sha256> as KeyInit>::new(&key.into());
        parts.iter().for_each(|part| mac.update(part));
        mac
    }

    pub(crate) fn sign(&self, parts: &[&[u8]]) -> [u8; 32] {
        self.mac(parts).finalize().into_bytes().into()
    }

    /// Compares in constant time.
    pub(crate) fn verify(&self, parts: &[&[u8]], proof: &[u8; 32]) -> bool {
        self.mac(parts).verify_slice(proof).is_ok()
    }

    pub(crate) fn derive(&self, parts: &[&[u8]]) -> Self {
        Self(self.sign(parts))
    }
}

/// `ALLRING_JOB_KEY`, or the option that stands for it.
#[derive(Clone, Default, PartialEq, Eq)]
pub enum JobKey {
    #[default]
    Unset,
    /// The user has chosen to run with no secret.
    OptedOut,
    /// `allring run` made it for one job. Ids leave it out, so that they can be handed to other jobs.
    Generated(String),
    User(String),
}

impl JobKey {
    const GENERATED_PREFIX: &str = "allring-run-";

    pub fn parse(text: Option<&str>) -> Self {
        match text.unwrap_or_default().trim() {
            "" => Self::Unset,
            text if text.eq_ignore_ascii_case("none") => Self::OptedOut,
            text if text.starts_with(Self::GENERATED_PREFIX) => Self::Generated(text.into()),
            text => Self::User(text.into()),
        }
    }

    pub(crate) fn generate() -> io::Result<String> {
        Ok(format!("{}{:032x}", Self::GENERATED_PREFIX, u128::from_le_bytes(random()?)))
    }

    /// The key, whether generated or the user's.
    pub fn text(&self) -> Option<&str> {
        match self {
            Self::Generated(text) | Self::User(text) => Some(text),
            _ => None,
        }
    }

    pub fn users_text(&self) -> Option<&str> {
        self.text().filter(|_| matches!(self, Self::User(_)))
    }
}
