//! The processor, and how much of it this process may use.

use allring_os::affinity::allowed_cores;
use allring_reduce::InstructionSet;

use super::finding::Finding;

const CHECK: &str = "cpu";

pub(super) fn examine() -> Vec<Finding> {
    let (set, cores) = (InstructionSet::best().name(), allowed_cores().len());
    let architecture = std::env::consts::ARCH;
    let kernel = rustix::system::uname().release().to_string_lossy().into_owned();
    let message =
        format!("Linux {kernel} on {architecture}, {set} reductions, {cores} core(s) allowed");
    let mut findings = vec![if cfg!(target_arch = "x86_64")
        && InstructionSet::available().len() == 1
    {
        let advice = "Reductions are slow without AVX2 and F16C. Give a virtual machine its host's CPU model.";
        Finding::warning(CHECK, message, advice)
    } else {
        Finding::ok(CHECK, message)
    }];
    // Unlike the affinity, this takes the control group's quota into account.
    let quota = std::thread::available_parallelism().map_or(cores, usize::from);
    if quota < cores {
        findings.push(Finding::note(
            CHECK,
            format!("a CPU quota gives this process only {quota} core(s) of time"),
            "Start no more ranks than that, or raise the container's CPU limit: a throttled rank stalls all.",
        ));
    }
    findings
}

/// From the cores that each of a host's ranks may use.
pub(super) fn oversubscription<'a>(
    ranks: impl ExactSizeIterator<Item = &'a [usize]>,
) -> Option<Finding> {
    let count = ranks.len();
    let cores = ranks.flatten().collect::<std::collections::HashSet<_>>().len();
    (1..count).contains(&cores).then(|| {
        Finding::warning(
            CHECK,
            format!("{count} ranks of one host share {cores} core(s)"),
            "Start fewer ranks on a host, or loosen the launcher's binding to cores.",
        )
    })
}
