//! How an encrypted TCP link frames a message: its header and then its payload, each sealed by itself, so that
//! the length is authenticated before anybody waits for that many bytes.

use std::io;

use allring_noise::Cipher;

/// `HEADER` is the length of a plain header.
pub(crate) struct EncryptedFraming<const HEADER: usize> {
    cipher: Cipher,
    /// What has been opened of the oldest message.
    header: Option<[u8; HEADER]>,
    has_payload: bool,
    payload: Vec<u8>,
}

impl<const HEADER: usize> EncryptedFraming<HEADER> {
    const SEALED_HEADER: usize = Cipher::sealed_len(HEADER);

    pub(crate) fn new(cipher: Cipher) -> Self {
        Self { cipher, header: None, has_payload: false, payload: Vec::new() }
    }

    /// The bytes that a message takes on the wire.
    pub(crate) fn sealed_len(payload: usize) -> usize {
        Self::SEALED_HEADER + Cipher::sealed_len(payload)
    }

    pub(crate) fn seal(
        &mut self,
        header: &[u8; HEADER],
        payload: &[u8],
        sealed: &mut [u8],
    ) -> io::Result<()> {
        let (first, rest) = sealed.split_at_mut(Self::SEALED_HEADER);
        self.cipher.seal(header, first)?;
        self.cipher.seal(payload, rest)
    }

    /// The header of the message at the start of `received`, if that has come.
    pub(crate) fn header(&mut self, received: &[u8]) -> io::Result<Option<[u8; HEADER]>> {
        if self.header.is_none()
            && let Some(sealed) = received.get(..Self::SEALED_HEADER)
        {
            self.open(sealed)?;
            self.header = self.payload.first_chunk().copied();
        }
        Ok(self.header)
    }

    /// The payload of a whole message, whose header has been read.
    pub(crate) fn payload(&mut self, message: &[u8]) -> io::Result<*const u8> {
        if !self.has_payload {
            self.open(&message[Self::SEALED_HEADER..])?;
            self.has_payload = true;
        }
        Ok(self.payload.as_ptr())
    }

    fn open(&mut self, sealed: &[u8]) -> io::Result<usize> {
        self.payload.resize(self.payload.len().max(sealed.len()), 0);
        self.cipher.open(sealed, &mut self.payload)
    }

    pub(crate) fn release(&mut self) {
        (self.header, self.has_payload) = (None, false);
    }
}
