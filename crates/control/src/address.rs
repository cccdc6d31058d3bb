//! Chooses the address that this process listens on.

use std::net::{IpAddr, SocketAddr, ToSocketAddrs};
use std::str::FromStr;

use allring_plan::{ErrorKind, Fault};

/// A list of interface name prefixes. `^` in front excludes them, and `=` matches whole names.
#[derive(Clone, Debug, Default)]
pub struct InterfaceFilter {
    text: String,
    exclude: bool,
    exact: bool,
    names: Vec<String>,
}

impl FromStr for InterfaceFilter {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let list = text.trim();
        let (exclude, list) = list.strip_prefix('^').map_or((false, list), |rest| (true, rest));
        let (exact, list) = list.strip_prefix('=').map_or((false, list), |rest| (true, rest));
        let names = list.split(',').map(str::trim).filter(|name| !name.is_empty());
        let names: Vec<_> = names.map(String::from).collect();
        if names.is_empty() {
            return Err("expected a list of interfaces, such as eth0,ib or ^docker");
        }
        Ok(Self { text: text.into(), exclude, exact, names })
    }
}

impl InterfaceFilter {
    /// How much the user wants an interface, lower being better, or `None` if not at all.
    fn preference(&self, interface: &str) -> Option<usize> {
        let matches = |name: &String| {
            if self.exact { interface == name } else { interface.starts_with(name) }
        };
        match self.names.iter().position(matches) {
            None if self.exclude || self.names.is_empty() => Some(0),
            found => found.filter(|_| !self.exclude),
        }
    }

    /// The best address that passes: a real interface before a bridge for containers or loopback, and
    /// IPv4 before IPv6.
    pub fn choose(&self) -> Result<IpAddr, Fault> {
        let all = if_addrs::get_if_addrs().map_err(|error| Fault::system("getifaddrs", error))?;
        let usable = all.iter().filter(|found| !(found.is_link_local() && found.ip().is_ipv6()));
        let ranked = usable.filter_map(|found| {
            let bridge = ["docker", "virbr", "br-"].iter().any(|name| found.name.starts_with(name));
            let down = !found.is_loopback() && !found.is_oper_up();
            let rank = (self.preference(&found.name)?, down, found.is_loopback(), bridge);
            Some((rank, found.ip().is_ipv6(), found.ip()))
        });
        ranked.min_by_key(|&(rank, ipv6, _)| (rank, ipv6)).map(|best| best.2).ok_or_else(|| {
            let mut names: Vec<_> = all.iter().map(|found| found.name.as_str()).collect();
            names.sort_unstable();
            names.dedup();
            let text = format!(
                "NCCL_SOCKET_IFNAME={:?} matches no interface with an address; there are: {}",
                self.text,
                names.join(", ")
            );
            Fault::new(ErrorKind::Configuration, text)
        })
    }
}

/// Resolves `host:port`, preferring IPv4 so that all ranks take the same address.
pub fn resolve(text: &str) -> Result<SocketAddr, String> {
    let found = text.to_socket_addrs().map_err(|error| format!("expected host:port: {error}"))?;
    match found.min_by_key(SocketAddr::is_ipv6) {
        Some(address) if address.port() == 0 => Err("the port must not be 0".into()),
        found => found.ok_or_else(|| "the host has no address".into()),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn filters_follow_the_syntax_of_nccl() {
        let passed = |filter: &str| {
            let filter: InterfaceFilter = filter.parse().unwrap();
            ["eth0", "eth01", "ib0"].map(|name| filter.preference(name))
        };
        assert_eq!(passed("ib, eth0"), [Some(1), Some(1), Some(0)]);
        assert_eq!(passed("=eth0"), [Some(0), None, None]);
        assert_eq!(passed("^eth"), [None, None, Some(0)]);
        assert_eq!(passed("^=eth0"), [None, Some(0), Some(0)]);
        assert!("^".parse::<InterfaceFilter>().is_err());
    }
}
