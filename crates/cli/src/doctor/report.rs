//! The doctor's output, as text or JSON.

use std::io::{self, Write};
use std::path::PathBuf;

use allring_base::logging::printable;
use allring_testkit::Failure;
use serde::Serialize;

use super::collectives::CollectiveMeasurement;
use super::finding::{Finding, Severity};
use super::links::LinkMeasurement;
use super::variables::{hide_secrets, host_label};

/// Raised only by a change that an existing reader could misread. New fields may appear without it.
const FORMAT_VERSION: u32 = 1;
const RANKS_NAMED: usize = 4;
/// The check of a job as a whole.
pub(super) const JOB: &str = "job";

#[derive(clap::Args)]
pub(super) struct ReportArguments {
    /// Print one JSON document
    #[arg(long)]
    json: bool,
    /// Also write that JSON to a file, to attach to a bug report. It holds no keys
    #[arg(long, value_name = "FILE")]
    report: Option<PathBuf>,
}

impl ReportArguments {
    fn save(&self, json: &str) -> Result<(), Failure> {
        let Some(file) = &self.report else { return Ok(()) };
        Ok(std::fs::write(file, json)
            .map_err(|error| format!("cannot write {}: {error}", file.display()))?)
    }
}

#[derive(Clone, Serialize)]
pub(super) struct DoctorReport {
    version: u32,
    allring: &'static str,
    healthy: bool,
    /// By rank.
    pub hosts: Vec<String>,
    pub findings: Vec<Finding>,
    pub links: Vec<LinkMeasurement>,
    pub cuda_links: Vec<LinkMeasurement>,
    pub collectives: Vec<CollectiveMeasurement>,
}

impl DoctorReport {
    pub(super) fn new(findings: Vec<Finding>) -> Self {
        let (version, allring) = (FORMAT_VERSION, env!("CARGO_PKG_VERSION"));
        let (hosts, (links, cuda_links, collectives)) = (vec![host_label()], Default::default());
        Self { version, allring, healthy: true, hosts, findings, links, cuda_links, collectives }
    }

    /// Returns whether nothing is broken.
    pub(super) fn write(mut self, output: &ReportArguments) -> Result<bool, Failure> {
        let json = self.finish()?;
        let saved = output.save(&json);
        match output.json {
            true => io::stdout().write_all(json.as_bytes())?,
            false => self.write_text(&mut io::stdout().lock())?,
        }
        saved.map(|()| self.healthy)
    }

    /// Writes the file as it should stay if this process is killed before `next`.
    pub(super) fn save_unfinished(
        &self,
        output: &ReportArguments,
        next: &str,
    ) -> Result<(), Failure> {
        let (mut report, message) = (self.clone(), format!("the doctor was ended before {next}"));
        let advice = "Read the launcher's output, which says what ended the job.";
        report.findings.push(Finding::error(JOB, message, advice));
        output.save(&report.finish()?)
    }

    /// Returns the JSON.
    fn finish(&mut self) -> Result<String, Failure> {
        hide_secrets(&mut self.findings);
        self.healthy = self.count(Severity::Error) == 0;
        Ok(serde_json::to_string_pretty(self)? + "\n")
    }

    fn count(&self, level: Severity) -> usize {
        self.findings.iter().filter(|finding| finding.level == level).count()
    }

    fn write_text(&self, out: &mut impl Write) -> io::Result<()> {
        writeln!(out, "allring {} on {}\n", self.allring, printable(&self.hosts[0]))?;
        for Finding { check, level, message, advice, ranks } in &self.findings {
            // What is fine is shown for rank 0 alone, so that a large job's report stays short.
            let whom = match ranks[..] {
                [] => String::new(),
                _ if *level >= Severity::Warning => format!("{}: ", self.name(ranks)),
                [0, ..] => String::new(),
                _ => continue,
            };
            let level = ["ok", "note", "WARNING", "ERROR"][*level as usize];
            writeln!(out, "{}", printable(&format!("{level:<8}{check:<11}{whom}{message}")))?;
            if let Some(advice) = advice {
                writeln!(out, "{:19}-> {}", "", printable(advice))?;
            }
        }
        let (errors, warnings) = (self.count(Severity::Error), self.count(Severity::Warning));
        let verdict = if self.healthy { "Nothing is broken" } else { "Something is broken" };
        writeln!(out, "\n{verdict}: {errors} error(s), {warnings} warning(s).")
    }

    fn name(&self, ranks: &[usize]) -> String {
        if ranks.len() > 2 && ranks.len() == self.hosts.len() {
            return "all ranks".into();
        }
        let name = |&rank: &usize| match self.hosts.get(rank) {
            Some(host) => format!("rank {rank} on {host}"),
            None => format!("rank {rank}"),
        };
        let mut names: Vec<_> = ranks.iter().take(RANKS_NAMED).map(name).collect();
        names.extend(
            (ranks.len() > RANKS_NAMED).then(|| format!("{} more", ranks.len() - RANKS_NAMED)),
        );
        names.join(if names.len() == 2 { " and " } else { ", " })
    }
}
