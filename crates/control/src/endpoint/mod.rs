//! One rank's endpoint in a job: its listeners, its control connections and the control thread that serves them.
//! The communicators that are split from one init share it.

mod call_log;
mod closing;
mod control_thread;
mod exit;
#[cfg(fuzzing)]
mod fuzzing;
mod group;
mod group_state;
mod hang_detector;
mod links;
mod out_of_band;
mod paths;
mod report;
mod shared;
mod shrink;
mod stalls;
mod status_server;
mod wait;

use std::io;
use std::sync::{Arc, Mutex, mpsc};
use std::thread::JoinHandle;
use std::time::Duration;

use allring_base::InternalError;
pub use call_log::Traced;
use control_thread::ControlThread;
pub use exit::{before_goodbye_at_exit, say_goodbye};
pub use group::Group;
pub use shared::{LinkEnd, LinkKind, OutOfBandMessage, Watcher};
pub use wait::{Wait, Waiting};

use self::shared::{ControlCommand, EndpointShared};
use crate::BootstrapResult;
use crate::reactor::Reactor;
use crate::trace::{TraceFile, Tracer};

/// How long init waits for its neighbours to answer.
const NEIGHBOUR_CONNECT_TIMEOUT: Duration = Duration::from_millis(500);

/// Dropping it says goodbye, and ends the thread.
pub struct Endpoint {
    shared: Arc<EndpointShared>,
    thread: Option<JoinHandle<()>>,
}

impl Endpoint {
    pub fn start(
        bootstrap_result: BootstrapResult,
        peer_timeout: Duration,
        trace: Option<TraceFile>,
    ) -> Result<Self, InternalError> {
        let BootstrapResult { rank, peer_infos, secret, encrypts, listeners } = bootstrap_result;
        let attempt = || {
            let (mut reactor, waker) = Reactor::new(secret, listeners)?;
            reactor.encrypts = encrypts;
            let tracer = trace.map(|file| Tracer::start(file, &peer_infos, rank)).transpose()?;
            let shared = Arc::new(EndpointShared {
                rank,
                peer_infos,
                peer_timeout,
                state: Mutex::default(),
                waker,
                left: false.into(),
                python_stack: Mutex::default(),
                tracer,
            });
            exit::register(&shared);
            let control_thread = ControlThread::new(Arc::clone(&shared), reactor);
            let thread = std::thread::Builder::new().name("allring-control".into());
            let (notify, connected) = mpsc::channel();
            let thread = thread.spawn(move || control_thread.run(move || _ = notify.send(())))?;
            // From here on, this rank's exit can be proved.
            let _ = connected.recv_timeout(NEIGHBOUR_CONNECT_TIMEOUT);
            io::Result::Ok(Self { shared, thread: Some(thread) })
        };
        attempt().map_err(|error| InternalError::system("starting the control thread", error))
    }

    /// The group of all the ranks that joined the rendezvous.
    pub fn world(&self) -> Group {
        Group::new(&self.shared, 0, (0..self.shared.peer_infos.len()).collect())
    }
}

impl Drop for Endpoint {
    fn drop(&mut self) {
        self.shared.command(ControlCommand::Leave);
        if let Some(thread) = self.thread.take() {
            let _ = thread.join();
        }
    }
}
