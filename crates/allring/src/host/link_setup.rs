//! Opens one link: gets its connections from the control plane, and then lets it set itself up.

use std::io;
use std::ops::{Deref, DerefMut};
use std::os::fd::{AsFd, AsRawFd};
use std::sync::Arc;

use allring_base::{Rank, TrafficClass, Transport, log};
use allring_control::{LinkEnd, LinkKind};
use allring_os::fork::CloseOnFork;
use allring_transport::shm::ShmLink;
use allring_transport::{GpuSlots, Link, LoopbackLink, RouteSearch, StripedLink, TcpLink};

use crate::comm_info::CommInfo;

/// A link in shared memory can also carry multicasts and references.
pub(super) enum OpenLink {
    SharedMemory(Box<ShmLink>),
    Other(Box<dyn Link>),
}

impl Deref for OpenLink {
    type Target = dyn Link;

    #[inline(always)]
    fn deref(&self) -> &Self::Target {
        match self {
            Self::SharedMemory(link) => &**link,
            Self::Other(link) => &**link,
        }
    }
}

impl DerefMut for OpenLink {
    #[inline(always)]
    fn deref_mut(&mut self) -> &mut Self::Target {
        match self {
            Self::SharedMemory(link) => &mut **link,
            Self::Other(link) => &mut **link,
        }
    }
}

/// It must outlive its link, and be dropped just before it.
#[derive(Default)]
pub(super) struct LinkSetup {
    close_on_fork: Vec<CloseOnFork>,
    /// By stream.
    ends: Vec<Option<LinkEnd>>,
    link: Option<PendingLink>,
}

/// A link that has its connections.
enum PendingLink {
    Made(OpenLink),
    Searching(Box<RouteSearch>),
}

impl LinkSetup {
    /// Whether only the link's own set-up is left, which may need the peer's program to make a call.
    pub(super) fn is_connected(&self) -> bool {
        self.link.is_some()
    }

    /// Returns the link, once, when it is ready.
    pub(super) fn poll(
        &mut self,
        info: &CommInfo,
        peer: Rank,
        class: TrafficClass,
        slots: Option<&Arc<dyn GpuSlots>>,
    ) -> io::Result<Option<OpenLink>> {
        if peer == info.rank() {
            return Ok(Some(OpenLink::Other(Box::<LoopbackLink>::default())));
        }
        let transport = info.transport(peer, class);
        let streams =
            if transport == Transport::Tcp { info.group.links().streams(peer) } else { 1 };
        // A GPU's channels have a stream each, and so spread over the interfaces.
        let (first, streams) = match class {
            TrafficClass::Proxy(_, channel) => (channel % streams, 1),
            _ if transport == Transport::Tcp => (0, streams.max(info.tcp_threads.with(peer) as u8)),
            _ => (0, streams),
        };
        let kind = if transport == Transport::Shm { LinkKind::Memory } else { LinkKind::Socket };
        if self.link.is_none() {
            self.ends.resize_with(streams.into(), || None);
            for (place, stream) in
                self.ends.iter_mut().zip(first..).filter(|entry| entry.0.is_none())
            {
                *place = info.group.links().open(peer, class, stream, kind)?;
                self.close_on_fork.extend(
                    place
                        .as_ref()
                        .filter(|_| kind == LinkKind::Socket)
                        .map(|end| CloseOnFork::on(end.descriptor.as_raw_fd())),
                );
            }
            if self.ends.iter().any(Option::is_none) {
                return Ok(None);
            }
            let made =
                wrap(info, peer, class, self.ends.drain(..).flatten().collect(), slots.cloned());
            self.link = Some(made.inspect_err(|_| self.close_on_fork.clear())?);
        }
        if let Some(PendingLink::Searching(search)) = &mut self.link {
            let Some(link) = search.poll()? else { return Ok(None) };
            self.link = Some(PendingLink::Made(OpenLink::Other(link)));
        }
        let Some(PendingLink::Made(link)) = &mut self.link else { return Ok(None) };
        if !link.establish()? {
            return Ok(None);
        }
        let transport = if info.has_fallen_back(peer) { Transport::Tcp } else { transport };
        match (kind, streams) {
            (LinkKind::Memory, _) => {
                log!(Info, Shm, info.rank(), "link to rank {peer} via {transport}")
            }
            (_, 1) => log!(Info, Net, info.rank(), "link to rank {peer} via {transport}"),
            _ => log!(
                Info,
                Net,
                info.rank(),
                "link to rank {peer} via {transport}, in {streams} streams on {} thread(s)",
                info.tcp_threads.with(peer)
            ),
        }
        Ok(match self.link.take() {
            Some(PendingLink::Made(link)) => Some(link),
            _ => None,
        })
    }
}

fn wrap(
    info: &CommInfo,
    peer: Rank,
    class: TrafficClass,
    mut ends: Vec<LinkEnd>,
    slots: Option<Arc<dyn GpuSlots>>,
) -> io::Result<PendingLink> {
    let (limit, first) = (info.link_limit(class), info.rank() < peer);
    let tcp = |LinkEnd { descriptor, cipher }| {
        let link = TcpLink::open(descriptor, limit)?;
        Ok(match cipher {
            Some(cipher) => link.with_cipher(cipher),
            None => link.with_checksums(info.settings.checksum),
        })
    };
    if ends.len() > 1 {
        let streams = ends.into_iter().map(tcp);
        let (threads, helpers) =
            (info.tcp_threads.with(peer), Arc::clone(&info.tcp_threads.helpers));
        let link = StripedLink::new(streams.collect::<io::Result<_>>()?, limit, threads, helpers);
        return Ok(PendingLink::Made(OpenLink::Other(Box::new(link))));
    }
    let end = ends.remove(0);
    Ok(PendingLink::Made(match (info.transport(peer, class), &info.network) {
        (Transport::Shm, _) => {
            OpenLink::SharedMemory(Box::new(ShmLink::open(end.descriptor.as_fd(), first, limit)?))
        }
        (_, Some(router)) => {
            return Ok(PendingLink::Searching(Box::new(router.open(
                peer,
                end.descriptor,
                limit,
                slots,
            )?)));
        }
        (_, None) => OpenLink::Other(Box::new(tcp(end)?)),
    }))
}

/// Closes the links that peers asked for and this rank never used, so that they stop waiting.
pub(crate) fn close_untaken_links(info: &CommInfo) {
    for (peer, class, descriptor) in info.group.closing().close() {
        if info.transport(peer, class) == Transport::Shm {
            drop(wrap(info, peer, class, vec![LinkEnd { descriptor, cipher: None }], None));
        } else {
            info.group.closing().announce(peer, class);
            let _ = TcpLink::open(descriptor, 0).map(|mut socket| socket.reset_on_close());
        }
    }
}
