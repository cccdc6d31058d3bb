//! The process's pre-shared key, which the ids and communicators that it makes from then on use.

use std::sync::Mutex;

use allring::Options;
use allring_base::{lock, variables};
use allring_control::secret::JobKey;

use crate::config::EncryptionConfig;
use crate::status::{ApiStatus, NcclError};

/// A shorter one could be guessed from a recorded handshake.
const MIN_KEY_BYTES: usize = 16;

static KEY: Mutex<Option<Vec<u8>>> = Mutex::new(None);

/// With a pre-shared key, a peer needs both that and any job key that the user has set.
pub(crate) fn apply(options: Options) -> Result<Options, NcclError> {
    let Some(key) = lock(&KEY).clone() else { return Ok(options) };
    let job_key = JobKey::parse(variables::JOB_KEY.text()?.as_deref());
    let users = job_key.users_text().unwrap_or_default();
    Ok(options.encrypt(true).job_key(format!("{key:?}{users}")))
}

export! {
    fn ncclSetEncryption(config: *const EncryptionConfig) {
        // SAFETY: the C caller vouches for the structure and its text.
        let key = unsafe { EncryptionConfig::key(config) }?;
        if key.as_ref().is_some_and(|key| key.len() < MIN_KEY_BYTES) {
            return Err(NcclError::argument(format!("the psk must have at least {MIN_KEY_BYTES} bytes")));
        }
        *lock(&KEY) = key;
        Ok(ApiStatus::Done)
    }
}
