//! Chooses what carries data between hosts: a plugin if one is named, else verbs, else TCP. Each rank offers
//! the best that it can open, and that is used if all offer the same.

use allring_log::log;
use allring_plan::{ErrorKind, Fault, Rank, Transport};
use allring_transport::{Network, plugin, verbs};

use crate::options::Settings;

pub(crate) struct Offer {
    pub transport: Transport,
    network: Option<&'static dyn Network>,
    /// Why each better transport cannot be used.
    obstacles: Vec<(Transport, String)>,
}

impl Offer {
    /// Fails if a transport is forced and cannot be opened, or if a variable is bad.
    pub(crate) fn new(settings: &Settings) -> Result<Self, Fault> {
        verbs::check_variables()?;
        let named =
            settings.net_plugin.as_deref().filter(|name| !name.eq_ignore_ascii_case("none"));
        let wanted = match settings.transport {
            Some(forced) => vec![forced],
            None if settings.local && settings.host_id.is_none() => Vec::new(),
            None => {
                named.map(|_| Transport::Plugin).into_iter().chain([Transport::Verbs]).collect()
            }
        };
        let mut obstacles = Vec::new();
        for transport in wanted {
            let opened = match transport {
                Transport::Plugin => {
                    named.ok_or("NCCL_NET_PLUGIN names none".into()).and_then(plugin::open)
                }
                Transport::Verbs => verbs::open(),
                _ => break,
            };
            match opened {
                Ok(network) => return Ok(Self { transport, network: Some(network), obstacles }),
                Err(why) if settings.transport.is_some() => {
                    return Err(Fault::new(
                        ErrorKind::Configuration,
                        format!("ALLRING_TRANSPORT is {transport}, but {why}"),
                    ));
                }
                Err(why) => obstacles.push((transport, why)),
            }
        }
        Ok(Self { transport: Transport::Tcp, network: None, obstacles })
    }

    /// What all ranks use, given what each offers. The log says why.
    pub(crate) fn settle(
        self,
        rank: Rank,
        offers: &[Transport],
    ) -> (Transport, Option<&'static dyn Network>) {
        for (transport, why) in &self.obstacles {
            match transport {
                Transport::Plugin => log!(Warn, Net, rank, "not using NCCL_NET_PLUGIN: {why}"),
                _ => log!(Info, Net, rank, "not using {transport}: {why}"),
            }
        }
        let Some(network) = self.network else { return (Transport::Tcp, None) };
        if let Some(other) = offers.iter().position(|&offer| offer != self.transport) {
            log!(
                Info,
                Net,
                rank,
                "not using {}: rank {other} offers {}",
                self.transport,
                offers[other]
            );
            return (Transport::Tcp, None);
        }
        log!(Info, Net, rank, "using {network}");
        (self.transport, Some(network))
    }
}
