//! Speaks for a rank that has ended for good. Otherwise a replacement, or a survivor that recovers, would wait for it
//! until the timeout.

use std::time::Duration;

use allring_base::{ErrorKind, InternalError};
use allring_control::bootstrap::{FixedAddress, Root};
use allring_control::secret::JobKey;
use allring_control::{BootstrapParams, PortReservation};

const PAUSE: Duration = Duration::from_millis(100);
/// Short of the time after which init warns.
const TIMEOUT: Duration = Duration::from_secs(5);

/// Fails every rendezvous of the job from now on, on a thread that lasts as long as this process.
pub(super) fn report(reservation: &PortReservation, rank: usize, size: usize) {
    let root = Root::Fixed(FixedAddress::new("127.0.0.1", reservation.address().port()));
    let key = JobKey::parse(Some(reservation.key()));
    let reason = InternalError::new(ErrorKind::Timeout, "it has ended, and will not be replaced");
    let speak = move || {
        loop {
            let params = BootstrapParams {
                profile: Err(reason.clone()),
                ..BootstrapParams::new(&root, &key, rank, size, TIMEOUT)
            };
            drop(params.bootstrap());
            std::thread::sleep(PAUSE);
        }
    };
    // Without the thread, the ranks' timeout ends the wait.
    drop(std::thread::Builder::new().spawn(speak));
}
