//! Proxy threads, which move the slots of a GPU's FIFOs to and from the network. They do no arithmetic, and know
//! nothing of calls, so a graph replay needs nothing of the caller.

mod channel;
mod thread;

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::mpsc::{self, Sender};
use std::thread::JoinHandle;

use allring_base::{FifoSet, InternalError, TrafficClass};
use allring_cuda::{AGGREGATOR_THREAD, ProxiedFifo, ProxyDemand};
use allring_transport::{Interest, Waiter};

use self::channel::class_of;
use self::thread::{Assignment, ProxyThread};
use crate::CancelToken;
use crate::comm_info::CommInfo;
use crate::host::Links;

struct RunningThread {
    assignments: Sender<Assignment>,
    /// It ends with the links that are still to be closed.
    handle: JoinHandle<Vec<Links>>,
}

/// Dropping it ends the threads, once they have sent what the kernels gave them.
pub(super) struct Proxies {
    info: Arc<CommInfo>,
    stop: CancelToken,
    /// By their numbers.
    threads: HashMap<usize, RunningThread>,
    served: Vec<TrafficClass>,
    /// What peers that are closing sent before this rank's first call on a channel, for its thread to take over.
    unserved: HashMap<TrafficClass, Links>,
}

impl Proxies {
    pub(super) fn new(info: &Arc<CommInfo>) -> Self {
        let (stop, threads, served, unserved) = Default::default();
        Self { info: Arc::clone(info), stop, threads, served, unserved }
    }

    pub(super) fn serve(
        &mut self,
        fifo: ProxiedFifo,
        demand: &Arc<ProxyDemand>,
    ) -> Result<(), InternalError> {
        let class = class_of(&fifo);
        let links = (!self.served.contains(&class)).then(|| {
            self.served.push(class);
            self.unserved.remove(&class).unwrap_or_else(|| Links::new(&self.info, class))
        });
        let number = if fifo.set == FifoSet::Aggregator {
            AGGREGATOR_THREAD
        } else {
            demand.thread_of(fifo.channel)
        };
        if !self.threads.contains_key(&number) {
            let thread = self.spawn(number, demand)?;
            self.threads.insert(number, thread);
        }
        // A thread that has ended has revoked the communicator, which is how everybody hears of it.
        let _ = self.threads[&number].assignments.send(Assignment { fifo, links });
        Ok(())
    }

    fn spawn(
        &self,
        number: usize,
        demand: &Arc<ProxyDemand>,
    ) -> Result<RunningThread, InternalError> {
        let (assignments, inbox) = mpsc::channel();
        let (info, stop) = (Arc::clone(&self.info), self.stop.clone());
        let thread = ProxyThread { info, stop, number, demand: Arc::clone(demand), inbox };
        let run = move || match number {
            AGGREGATOR_THREAD => thread.serve_aggregator(),
            _ => thread.serve_links(),
        };
        let handle = std::thread::Builder::new().name("allring-proxy".into()).spawn(run);
        let handle =
            handle.map_err(|error| InternalError::system("starting a proxy thread", error))?;
        demand.register(number, handle.thread());
        Ok(RunningThread { assignments, handle })
    }

    /// Has the links of peers that are closing drained, by their threads or else here. Says whether anything came.
    pub(super) fn drain(&mut self, interest: &mut Interest) -> bool {
        let (info, mut moved) = (&*self.info, false);
        for class in info.group.closing().classes().into_iter().filter(|class| class.is_on_stream())
        {
            if self.served.contains(&class) && info.check().is_ok() {
                self.threads.values().for_each(|thread| thread.handle.thread().unpark());
            } else {
                moved |= self
                    .unserved
                    .entry(class)
                    .or_insert_with(|| Links::new(info, class))
                    .drain(info, interest);
            }
        }
        moved
    }

    /// Waits for the threads, if there are any, to deliver what the kernels gave them and end.
    pub(super) fn stop(&mut self) {
        if self.threads.is_empty() {
            return;
        }
        self.stop.cancel();
        let threads: Vec<_> = self.threads.drain().map(|(_, thread)| thread.handle).collect();
        threads.iter().for_each(|thread| thread.thread().unpark());
        // A peer may be waiting for us on any channel, before it comes to the one that we wait on. So all close at
        // once, and those that we never used are drained meanwhile.
        let info = Arc::clone(&self.info);
        std::thread::scope(|scope| {
            let (mut serving, mut closing, mut waiter) = (threads, Vec::new(), Waiter::new(true));
            while !(serving.is_empty() && closing.is_empty()) {
                let ended = serving.extract_if(.., |thread| thread.is_finished());
                for mut links in ended.flat_map(|thread| thread.join().unwrap_or_default()) {
                    let info = &*info;
                    let close = move || (links.close(info), links).1;
                    match std::thread::Builder::new()
                        .name("allring-proxy".into())
                        .spawn_scoped(scope, close)
                    {
                        Ok(thread) => closing.push(thread),
                        Err(error) => drop(
                            info.group
                                .revoke(InternalError::system("starting a proxy thread", error)),
                        ),
                    }
                }
                for links in closing
                    .extract_if(.., |thread| thread.is_finished())
                    .flat_map(|thread| thread.join())
                {
                    self.served.retain(|&class| class != links.class);
                    self.unserved.insert(links.class, links);
                }
                waiter
                    .after_poll(self.drain(&mut Interest::default()), Interest::add_polled_source);
            }
        });
    }

    pub(super) fn have_stopped(&self) -> bool {
        self.stop.is_cancelled()
    }
}

impl Drop for Proxies {
    fn drop(&mut self) {
        self.stop();
    }
}
