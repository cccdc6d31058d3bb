//! Combines a communicator's options with the variables and the defaults.

use std::fmt::Display;
use std::path::PathBuf;
use std::time::Duration;

use allring_base::logging::Subsystem;
use allring_base::variables::{self, Variable, parse_switch};
use allring_base::{
    Algorithm, CollectiveArgs, ErrorKind, InternalError, Keyword, Transport, fallbacks,
};
use allring_control::bootstrap::FixedAddress;
use allring_control::secret::JobKey;
use allring_control::{InterfaceFilter, MAX_ADDRESSES, RootAddress, resolve};
use allring_cuda::{P2pLevel, PathSettings};
use allring_switch::Mode;

use crate::CancelToken;
use crate::options::{OptionValue, Options};

/// Options with the variables and defaults applied.
#[derive(Clone)]
pub(crate) struct CommSettings {
    pub transport: Option<Transport>,
    pub algorithm: Option<Algorithm>,
    pub reproducible: bool,
    pub timeout: Duration,
    /// A grow or a recovery may have its own.
    pub init_timeout: Duration,
    pub peer_timeout: Duration,
    pub address: Option<FixedAddress>,
    /// Whether it came from a variable.
    pub address_is_shared: bool,
    /// Set under `allring run`.
    pub launch_address: Option<FixedAddress>,
    /// Whether the ranks are those that `allring run` started.
    pub is_whole_launch: bool,
    /// How many inits at the meeting address this process had made before this one.
    pub init_number: Option<u64>,
    /// Whether the whole job is known to be on this host, so that it listens only on loopback.
    pub local: bool,
    pub job_key: JobKey,
    pub encrypts: bool,
    /// Whether init waits for the replacement of a rank that dies in it.
    pub rejoins: bool,
    pub interfaces: Option<InterfaceFilter>,
    pub tcp_streams: Option<u8>,
    pub checksum: bool,
    pub single_copy: bool,
    pub switch: Option<RootAddress>,
    pub switch_key: Option<String>,
    pub switch_mode: Mode,
    pub net: Option<String>,
    pub net_plugin: Option<String>,
    pub host_id: Option<String>,
    pub trace: Option<PathBuf>,
    pub cancel: CancelToken,
    pub cuda_device: Option<usize>,
    pub max_cuda_blocks: usize,
    pub cuda_paths: PathSettings,
    pub gpu_direct_level: Option<P2pLevel>,
    pub socket_threads: Option<usize>,
    pub blocking: bool,
    pub hold_failed_streams: bool,
}

impl CommSettings {
    /// Where a process can find the job without being handed an id.
    pub(crate) fn meeting_address(&self) -> Option<FixedAddress> {
        self.address
            .clone()
            .or_else(|| self.launch_address.clone().filter(|_| self.is_whole_launch))
    }

    /// Between hosts only TCP can be encrypted.
    fn with_only_encrypted_paths(self) -> Result<Self, InternalError> {
        let refuse = |what| misconfigured(format!("{what}, which ALLRING_ENCRYPT=1 rules out"));
        if let Some(forced @ (Transport::Verbs | Transport::Plugin)) = self.transport {
            return Err(refuse(format!("ALLRING_TRANSPORT is {forced}")));
        }
        if self.algorithm == Some(Algorithm::Switch) {
            return Err(refuse("ALLRING_ALGO is switch".into()));
        }
        let is_tcp = |net: &String| net.eq_ignore_ascii_case("socket");
        let asked_for = [
            (variables::SWITCH, self.switch.is_some()),
            (variables::NET, !self.net.iter().all(is_tcp)),
            (
                variables::NET_PLUGIN,
                self.net_plugin.iter().any(|name| !name.eq_ignore_ascii_case("none")),
            ),
        ];
        for (variable, _) in asked_for.into_iter().filter(|entry| entry.1) {
            let text = format!("not using {}: only TCP can be encrypted", variable.usual_name());
            fallbacks::report(Subsystem::Net, None, text);
        }
        Ok(Self { switch: None, net: Some("Socket".into()), net_plugin: None, ..self })
    }

    /// Whether the call must keep the fixed order, with partial results in the accumulator's type.
    #[inline]
    pub(crate) fn is_ordered(&self, args: &CollectiveArgs) -> bool {
        let is_deterministic = self.reproducible && self.algorithm != Some(Algorithm::Ring);
        is_deterministic && args.collective.reduces() && args.operator.rounds(args.data_type)
    }
}

impl Options {
    /// Fills in what is not set from the variables.
    pub(crate) fn resolve(&self) -> Result<CommSettings, InternalError> {
        allring_base::logging::ensure_configured()?;
        let interfaces = self.parsed(variables::SOCKET_IFNAME, parse_interfaces)?;
        let launch_address = self.parsed(variables::LAUNCH_ADDRESS, str::parse)?;
        let address = match self.get(variables::COMM_ID) {
            Some(OptionValue::Text(text)) if text.trim().is_empty() => None,
            _ => self.parsed(variables::COMM_ID, str::parse)?,
        };
        let algorithm = self.parsed(variables::ALGO, Algorithm::from_name)?;
        let switch = self.parsed(variables::SWITCH, resolve)?;
        if algorithm == Some(Algorithm::Switch) && switch.is_none() {
            return Err(misconfigured("ALLRING_ALGO is switch, but ALLRING_SWITCH is not set"));
        }
        let timeout = self.time(variables::TIMEOUT)?.unwrap_or(Duration::from_secs(600));
        let settings = CommSettings {
            switch,
            encrypts: self.parsed(variables::ENCRYPT, parse_switch)?.unwrap_or(false),
            rejoins: self.parsed(variables::REJOIN, parse_switch)?.unwrap_or(false),
            switch_key: self.text(variables::SWITCH_KEY)?,
            switch_mode: self.parsed(variables::SWITCH_MODE, Mode::from_name)?.unwrap_or_default(),
            transport: self.parsed(variables::TRANSPORT, Transport::from_name)?,
            algorithm,
            reproducible: self.parsed(variables::REPRODUCIBLE, parse_switch)?.unwrap_or(true),
            timeout,
            init_timeout: timeout,
            peer_timeout: self.time(variables::PEER_TIMEOUT)?.unwrap_or(Duration::from_secs(30)),
            is_whole_launch: false,
            init_number: None,
            local: false,
            address,
            address_is_shared: self.get(variables::COMM_ID).is_none(),
            launch_address,
            job_key: JobKey::parse(self.text(variables::JOB_KEY)?.as_deref()),
            interfaces,
            tcp_streams: self.parsed(variables::TCP_STREAMS, parse_streams)?,
            checksum: self.parsed(variables::CHECKSUM, parse_switch)?.unwrap_or(true),
            single_copy: self
                .parsed(variables::SINGLE_COPY, parse_switch)?
                .unwrap_or_else(|| !allring_os::process::has_seccomp_filter()),
            net: self.text(variables::NET)?,
            net_plugin: self.text(variables::NET_PLUGIN)?,
            host_id: self.text(variables::HOSTID)?,
            trace: self.path(variables::TRACE)?,
            cancel: self.cancel.clone().unwrap_or_default(),
            cuda_device: self.cuda_device,
            max_cuda_blocks: self.parsed(variables::MAX_CTAS, parse_count)?.unwrap_or(usize::MAX),
            cuda_paths: PathSettings {
                p2p_level: match self.parsed(variables::P2P_DISABLE, parse_switch)? {
                    Some(true) => Some(P2pLevel::SameGpu),
                    _ => self.parsed(variables::P2P_LEVEL, str::parse)?,
                },
                shared_memory: self.parsed(variables::SHM_DISABLE, parse_switch)? != Some(true),
            },
            gpu_direct_level: self.parsed(variables::NET_GDR_LEVEL, str::parse)?,
            socket_threads: self.parsed(variables::SOCKET_NTHREADS, parse_count)?,
            blocking: self.parsed(variables::COMM_BLOCKING, parse_switch)?.unwrap_or(true),
            hold_failed_streams: self.hold_failed_streams.unwrap_or(true),
        };
        if settings.encrypts { settings.with_only_encrypted_paths() } else { Ok(settings) }
    }

    fn parsed<T, E: Display>(
        &self,
        variable: Variable,
        parse: impl FnOnce(&str) -> Result<T, E>,
    ) -> Result<Option<T>, InternalError> {
        let Some(OptionValue::Text(text)) = self.get(variable) else { return variable.read(parse) };
        let bad = |error| format!("the option for {} is {text:?}: {error}", variable.name);
        parse(text.trim()).map(Some).map_err(|error| misconfigured(bad(error)))
    }

    fn text(&self, variable: Variable) -> Result<Option<String>, InternalError> {
        match self.get(variable) {
            Some(OptionValue::Text(text)) => Ok(Some(text.clone())),
            _ => variable.text(),
        }
    }

    fn time(&self, variable: Variable) -> Result<Option<Duration>, InternalError> {
        match self.get(variable) {
            Some(&OptionValue::Time(Duration::ZERO)) => {
                Err(misconfigured("a timeout must be longer than zero"))
            }
            Some(&OptionValue::Time(time)) => Ok(Some(time)),
            _ => self.parsed(variable, parse_duration),
        }
    }

    fn path(&self, variable: Variable) -> Result<Option<PathBuf>, InternalError> {
        match self.get(variable) {
            Some(OptionValue::Path(path)) => Ok(Some(path.clone())),
            _ => self.parsed(variable, str::parse),
        }
    }
}

fn misconfigured(text: impl Into<String>) -> InternalError {
    InternalError::new(ErrorKind::Configuration, text)
}

fn parse_interfaces(text: &str) -> Result<InterfaceFilter, String> {
    let filter: InterfaceFilter = text.parse()?;
    filter.candidates().map(|_| filter).map_err(|fault| fault.text)
}

fn parse_streams(text: &str) -> Result<u8, String> {
    let streams =
        text.parse().ok().filter(|&streams| (1..=MAX_ADDRESSES).contains(&usize::from(streams)));
    streams.ok_or_else(|| format!("expected 1 to {MAX_ADDRESSES}"))
}

fn parse_count(text: &str) -> Result<usize, &'static str> {
    text.parse().ok().filter(|&count| count > 0).ok_or("expected a whole number above zero")
}

fn parse_duration(text: &str) -> Result<Duration, &'static str> {
    const EXPECTED: &str =
        "expected a time above zero, such as 500ms, 30s, 10m, 2h or plain seconds";
    let number = text.trim_end_matches(|c: char| c.is_ascii_alphabetic());
    let unit = match &*text[number.len()..].to_ascii_lowercase() {
        "ms" => 0.001,
        "" | "s" => 1.0,
        "m" | "min" => 60.0,
        "h" => 3600.0,
        _ => return Err(EXPECTED),
    };
    let seconds = number.trim().parse::<f64>().map_err(|_| EXPECTED)? * unit;
    Duration::try_from_secs_f64(seconds).ok().filter(|time| !time.is_zero()).ok_or(EXPECTED)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_limit_of_no_blocks_is_refused() {
        let resolve = |blocks| Options::new().max_cuda_blocks(blocks).resolve();
        assert_eq!(resolve(7).map(|settings| settings.max_cuda_blocks), Ok(7));
        assert!(resolve(0).is_err_and(|fault| fault.text.contains("MAX_CTAS")));
    }

    #[test]
    fn durations_take_units_in_any_case() {
        let parsed =
            ["500ms", "30 S", "10m", "1.5", "2H"].map(|text| parse_duration(text).unwrap());
        assert_eq!(parsed.map(|time| time.as_millis()), [500, 30_000, 600_000, 1500, 7_200_000]);
        for bad in ["0", "-1", "soon", "5 days", "1e400", "nan", "ms", "1,5"] {
            assert!(parse_duration(bad).is_err(), "{bad}");
        }
    }
}
