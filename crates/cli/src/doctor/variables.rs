//! The environment and the configuration files: misspelt names, and values that the library refuses or ignores.

use std::path::Path;
use std::process::Command;
use std::time::Duration;
use std::{env, io};

use allring::{Communicator, ErrorKind};
use allring_base::variables::{self, RawValue, Variable, config_files, ignored_values};
use allring_control::bootstrap::FixedAddress;
use allring_control::secret::JobKey;
use allring_control::trace::TraceFile;
use rustix::fs::{Access, access};

use super::finding::{Finding, Severity};
use super::probe::Probe;

const CHECK: &str = "variables";
const REFUSED: &str = "Correct or unset it: no job starts with it.";
const IGNORED: &str = "Correct or remove it: jobs ignore it.";
const PREFIX: &str = "ALLRING_";

fn suffix(variable: &Variable) -> &'static str {
    &variable.name[PREFIX.len()..]
}

fn all_spellings() -> impl Iterator<Item = &'static str> {
    variables::ALL.iter().flat_map(|variable| variable.spellings())
}

/// A variable that is set and takes effect.
struct Setting {
    variable: Variable,
    name: &'static str,
    raw: RawValue,
    value: String,
}

/// The settings that the library accepts.
pub(super) struct Variables(Vec<Setting>);

impl Variables {
    pub(super) fn examine(timeout: Duration) -> (Self, Vec<Finding>) {
        let read = |&variable: &Variable| {
            variable.spellings().find_map(|name| {
                let raw = RawValue::of(name)?;
                let value = raw.value.to_string_lossy().trim().to_owned();
                Some(Setting { variable, name, raw, value })
            })
        };
        let mut variables = Self(variables::ALL.iter().filter_map(read).collect());
        let refusals = variables.drop_refused(timeout);
        let show = |Setting { variable, name, raw, value }: &Setting| match variable.is_secret {
            true => format!("{name} (hidden){}", raw.origin()),
            false => format!("{name}={value}{}", raw.origin()),
        };
        let mut findings = match variables.0.iter().map(show).collect::<Vec<_>>() {
            shown if !shown.is_empty() => vec![Finding::ok(CHECK, shown.join(", "))],
            _ if refusals.is_empty() => vec![Finding::ok(CHECK, "none is set")],
            _ => Vec::new(),
        };
        findings.extend(refusals);
        let mut names: Vec<_> = env::vars_os().map(|pair| pair.0).collect();
        names.extend(config_files().assignments.iter().map(|found| (&found.name).into()));
        names.sort_unstable();
        names.dedup();
        let unreadable = |problem| Finding::warning(CHECK, problem, IGNORED);
        findings.extend(config_files().unreadable.iter().map(unreadable));
        findings.extend(names.iter().filter_map(|name| misspelling(&name.to_string_lossy())));
        findings.extend(variables.check_key());
        (variables, findings)
    }

    /// Whether anybody could join at `NCCL_COMM_ID`.
    fn check_key(&self) -> Option<Finding> {
        self.get(variables::COMM_ID)?;
        let address = variables::COMM_ID.read(str::parse::<FixedAddress>).ok()??;
        let interfaces = variables::SOCKET_IFNAME.read(str::parse).ok()?;
        address.check_key(&JobKey::Unset, interfaces.as_ref()).err()?;
        let message = format!("ranks meet at {address} with no secret, so anyone could join");
        let advice = "Set ALLRING_JOB_KEY to the same secret on every rank.";
        match JobKey::parse(self.get(variables::JOB_KEY)) {
            JobKey::Unset => {
                Some(Finding::error(CHECK, message + ", and init refuses that", advice))
            }
            JobKey::OptedOut => Some(Finding::warning(CHECK, message, advice)),
            _ => None,
        }
    }

    /// The library judges the values. It stops at the first that it refuses, so it is asked again without that.
    fn drop_refused(&mut self, timeout: Duration) -> Vec<Finding> {
        let mut refusals = Vec::new();
        if let Some(path) = self.get(variables::TRACE)
            && let Err(error) = try_trace(path.as_ref())
        {
            refusals.push(Finding::error(
                CHECK,
                format!("ALLRING_TRACE is {path}: {error}"),
                REFUSED,
            ));
            self.0.retain(|set| set.variable != variables::TRACE);
        }
        while !self.0.is_empty() {
            let (found, before) = (self.run(Probe::Variables, timeout), self.0.len());
            for finding in &found {
                let mut words =
                    finding.message.split(|c: char| !c.is_ascii_uppercase() && c != '_');
                let named = |word| {
                    self.0.iter().position(|set| set.variable.spellings().any(|name| name == word))
                };
                if let Some(culprit) = words.find_map(named) {
                    self.0.remove(culprit);
                }
            }
            let refused = found.iter().any(|finding| finding.level == Severity::Error);
            refusals.extend(found);
            if !refused || self.0.len() == before {
                break;
            }
        }
        refusals
    }

    fn get(&self, variable: Variable) -> Option<&str> {
        self.0.iter().find(|set| set.variable == variable).map(|set| &*set.value)
    }

    /// The paths to try.
    pub(super) fn paths(&self) -> impl Iterator<Item = Probe> {
        // Loading the default plugin here could crash the doctor, so its probe finds out whether there is one.
        let named = self.get(variables::NET_PLUGIN);
        let plugin = named.is_none_or(|name| !name.eq_ignore_ascii_case("none"));
        let optional =
            [plugin.then_some(Probe::Plugin), self.get(variables::SWITCH).map(|_| Probe::Switch)];
        let always = [Probe::Verbs, Probe::Cuda, Probe::Shm, Probe::Tcp];
        always.into_iter().chain(optional.into_iter().flatten())
    }

    pub(super) fn run(&self, probe: Probe, timeout: Duration) -> Vec<Finding> {
        probe.run(timeout, |command| self.set_environment(probe, command))
    }

    /// Leaves a probe only the accepted settings that concern it.
    fn set_environment(&self, probe: Probe, command: &mut Command) {
        let concerns = |suffix: &str| match probe {
            // A probe must not appear in a job's trace.
            Probe::Variables => suffix != "TRACE",
            Probe::Verbs => suffix == "NET_GDR_LEVEL" || suffix.starts_with("IB_"),
            Probe::Tcp => suffix == "TCP_STREAMS",
            Probe::Plugin => suffix.starts_with("NET_") || suffix.starts_with("IB_"),
            Probe::Switch => suffix.starts_with("SWITCH"),
            Probe::Shm | Probe::Cuda => false,
        };
        for name in all_spellings() {
            if !self.0.iter().any(|set| set.name == name && concerns(suffix(&set.variable))) {
                // An empty value hides that of a configuration file.
                match config_files().get(name) {
                    Some(_) => command.env(name, ""),
                    None => command.env_remove(name),
                };
            }
        }
        if probe == Probe::Plugin {
            // A plugin opens listeners of its own.
            command.env("NCCL_SOCKET_IFNAME", "lo");
        }
    }
}

/// A failure may quote a driver's or a plugin's own words, and a mistyped line of a configuration file may make a key
/// part of another variable's value.
pub(super) fn hide_secrets(findings: &mut [Finding]) {
    /// A shorter key would be found in ordinary words.
    const MIN_LEN: usize = 7;
    for secret in variables::ALL.iter().filter(|variable| variable.is_secret) {
        let key = secret.text().ok().flatten().filter(|key| key.len() >= MIN_LEN);
        for Finding { message, level, .. } in &mut *findings {
            if let Some(key) = key.as_ref().filter(|_| *level != Severity::Ok) {
                *message = message.replace(key, "(hidden)");
            }
            if let Some((before, value)) = message.split_once(&format!("{}=", secret.name))
                && !value.starts_with("none")
            {
                *message = format!("{before}{}=(the rest is hidden)", secret.name);
            }
        }
    }
}

/// What this host is called in reports.
pub(super) fn host_label() -> String {
    let chosen = variables::HOSTID.text().ok().flatten();
    chosen.unwrap_or_else(allring_base::logging::host_name)
}

/// The values that init ignores in this process, and then the first that it refuses.
pub(super) fn try_init() -> Vec<Finding> {
    let error =
        Communicator::local(1).err().filter(|error| error.kind() == ErrorKind::Configuration);
    let ignored = ignored_values().into_iter().map(|text| Finding::warning(CHECK, text, IGNORED));
    ignored.chain(error.map(|error| Finding::error(CHECK, error.reason(), REFUSED))).collect()
}

/// Finds what opening a trace would, without starting one.
fn try_trace(path: &Path) -> io::Result<()> {
    let writable = |path: &Path| Ok(access(path, Access::WRITE_OK)?);
    match path.metadata() {
        Ok(found) if found.is_file() && found.len() == 0 => writable(path),
        Ok(_) => TraceFile::open(path).map(drop),
        Err(_) => writable(&path.with_file_name(".")),
    }
}

/// The value is never shown, since the name may be a misspelt key's.
fn misspelling(name: &str) -> Option<Finding> {
    if all_spellings().any(|known| known == name) {
        return None;
    }
    let suffixes = || variables::ALL.iter().map(suffix);
    let upper = name.to_ascii_uppercase();
    let rate = |suffix| (strsim::damerau_levenshtein(&upper, &format!("{PREFIX}{suffix}")), suffix);
    let (distance, nearest) = suffixes().map(rate).min()?;
    let guess = match upper.strip_prefix(PREFIX) {
        _ if distance <= 2 => Some(nearest),
        // As ALGORITHM for ALGO, or IFNAME for SOCKET_IFNAME.
        Some(rest) => suffixes()
            .filter(|known| rest.contains(known) || rest.len() > 2 && known.contains(rest))
            .min_by_key(|&known| rate(known)),
        None => return None,
    };
    let advice = match guess {
        Some(suffix) => format!("Did you mean {PREFIX}{suffix}?"),
        None => "Unset it, or look the name up in docs/usage.md.".into(),
    };
    Some(Finding::warning(
        CHECK,
        format!("{name} is not a variable of allring, and has no effect"),
        &advice,
    ))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn near_misses_get_a_suggestion_and_unrelated_names_are_ignored() {
        for (name, meant) in [
            ("ALLRING_TIMOUT", "TIMEOUT"),
            ("allring_algo", "ALGO"),
            ("ALRING_DEBUG", "DEBUG"),
            ("ALLRING_ALGORITHM", "ALGO"),
            ("ALLRING_IFNAME", "SOCKET_IFNAME"),
            ("ALLRING_PEER_TIMEOUT_MS", "PEER_TIMEOUT"),
        ] {
            assert_eq!(
                misspelling(name).unwrap().advice.unwrap(),
                format!("Did you mean {PREFIX}{meant}?")
            );
        }
        assert!(misspelling("ALLRING_BANANA").unwrap().advice.unwrap().starts_with("Unset"));
        assert_eq!(
            ["PATH", "NCCL_DEBUG", "NCCL_PROTO", "ALLRING_ALGO"].map(misspelling),
            [const { None }; 4]
        );
    }
}
