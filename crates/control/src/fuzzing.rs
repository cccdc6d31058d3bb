//! Lets the fuzz targets reach private code.

use std::io;
use std::os::fd::OwnedFd;

use crate::connection::Connection;

/// The reading half of a control connection.
pub struct FrameReader(Connection);

impl FrameReader {
    pub fn new(socket: OwnedFd, trusted: bool) -> io::Result<Self> {
        let mut connection = Connection::new(socket.into())?;
        if trusted {
            connection.trust();
        }
        Ok(Self(connection))
    }

    pub fn receive(&mut self) -> io::Result<Option<Vec<u8>>> {
        Ok(self.0.receive()?.map(|frame| frame.bytes))
    }
}
