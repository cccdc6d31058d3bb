//! The variables that steer the choice of a port.

use allring_log::{parse_switch, variable};
use allring_plan::Fault;

pub(super) struct Settings {
    pub disabled: bool,
    pub ports: Option<PortFilter>,
    pub gid_index: Option<u8>,
}

impl Settings {
    pub(super) fn from_variables() -> Result<Self, Fault> {
        Ok(Self {
            disabled: variable(&["ALLRING_IB_DISABLE", "NCCL_IB_DISABLE"], parse_switch)?
                == Some(true),
            ports: variable(&["ALLRING_IB_HCA", "NCCL_IB_HCA"], PortFilter::parse)?,
            gid_index: variable(&["ALLRING_IB_GID_INDEX", "NCCL_IB_GID_INDEX"], parse_gid_index)?
                .flatten(),
        })
    }
}

/// As in NCCL, -1 leaves the choice to us.
fn parse_gid_index(text: &str) -> Result<Option<u8>, &'static str> {
    match text {
        "-1" => Ok(None),
        _ => text.parse().map(Some).map_err(|_| "expected -1, or an index up to 255"),
    }
}

/// `NAME[:PORT],…`, where names are prefixes. A leading `^` excludes them, and then `=` makes them exact.
pub(super) struct PortFilter {
    excludes: bool,
    exact: bool,
    entries: Vec<(String, Option<u8>)>,
}

impl PortFilter {
    fn parse(text: &str) -> Result<Self, &'static str> {
        const EXPECTED: &str = "expected a list such as mlx5_0:1,mlx5_1";
        let (excludes, text) = text.strip_prefix('^').map_or((false, text), |rest| (true, rest));
        let (exact, text) = text.strip_prefix('=').map_or((false, text), |rest| (true, rest));
        let parse_entry = |entry: &str| match entry.split_once(':') {
            None => Ok((entry.into(), None)),
            Some((name, port)) => Ok((name.into(), Some(port.parse().map_err(|_| EXPECTED)?))),
        };
        let entries = text.split(',').map(str::trim).filter(|entry| !entry.is_empty());
        let entries = entries.map(parse_entry).collect::<Result<Vec<_>, &str>>()?;
        if entries.is_empty() { Err(EXPECTED) } else { Ok(Self { excludes, exact, entries }) }
    }

    /// The ports that the list gives for a device. `None` stands for all.
    fn listed(&self, device: &str) -> impl Iterator<Item = Option<u8>> {
        let names = move |name: &str| name == device || !self.exact && device.starts_with(name);
        self.entries.iter().filter(move |entry| names(&entry.0)).map(|entry| entry.1)
    }

    /// Whether some port of the device may be admitted.
    pub(super) fn admits_device(&self, device: &str) -> bool {
        match self.excludes {
            true => self.listed(device).all(|port| port.is_some()),
            false => self.listed(device).next().is_some(),
        }
    }

    pub(super) fn admits(&self, device: &str, port: u8) -> bool {
        self.listed(device).any(|listed| listed.is_none_or(|only| only == port)) != self.excludes
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_port_filter_has_nccls_syntax() {
        let ports = [("mlx5_1", 1), ("mlx5_1", 2), ("mlx5_10", 1), ("rxe0", 1)];
        for (text, expected) in [
            ("mlx5", [true, true, true, false]),
            ("mlx5_1:1, rxe", [true, false, true, true]),
            ("=mlx5_1", [true, true, false, false]),
            ("^mlx5_1", [false, false, false, true]),
            ("^=mlx5_1:2,rxe0", [true, false, true, false]),
        ] {
            let filter = PortFilter::parse(text).unwrap();
            let admitted = |(name, port)| filter.admits_device(name) && filter.admits(name, port);
            assert_eq!(ports.map(admitted), expected, "{text}");
        }
        assert!(["^", ",", "mlx5:one"].iter().all(|text| PortFilter::parse(text).is_err()));
    }
}
