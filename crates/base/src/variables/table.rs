//! Every variable of allring. Settings, `allring doctor` and Python's keywords are driven by this table, and a test
//! compares it with docs/usage.md.

use super::nccl_values as nccl;
use super::read::OptionType::{Choice, Count, Flag, Path, Seconds, Text};
use super::read::{Strictness, Variable};
use crate::{Algorithm, Keyword, Transport};

/// A row gives what follows `ALLRING_`. With `nccl`, that may also follow `NCCL_`.
macro_rules! variables {
    ($($name:ident $(: nccl($syntax:path))? $(.$property:ident($($argument:expr),*))*;)*) => {
        $(
            pub const $name: Variable = Variable::new(concat!("ALLRING_", stringify!($name)))
                $(.nccl(concat!("NCCL_", stringify!($name)), $syntax))?
                $(.$property($($argument),*))*;
        )*
        pub const ALL: &[Variable] = &[$($name),*];
    };
}

variables! {
    ALGO.python("algorithm", Choice(choice::<Algorithm>));
    CHECKSUM;
    ENCRYPT.python("encrypt", Flag);
    JOB_KEY.python("job_key", Text).secret();
    // Where the ranks of `allring run` meet. Unlike `COMM_ID`, it has no effect on unique ids.
    LAUNCH_ADDRESS;
    // Where libnccl tells `allring run --nccl` that it has been used.
    LAUNCH_SOCKET;
    PEER_TIMEOUT.python("peer_timeout", Seconds);
    REJOIN.python("rejoin", Flag);
    REPRODUCIBLE.python("reproducible", Flag);
    SINGLE_COPY;
    SWITCH.python("switch", Text);
    SWITCH_KEY.python("switch_key", Text).secret();
    SWITCH_MODE.python("switch_mode", Text);
    TCP_STREAMS.python("tcp_streams", Count);
    TIMEOUT.python("timeout", Seconds);
    TRACE.python("trace", Path);
    TRANSPORT.python("transport", Choice(choice::<Transport>));

    COMM_BLOCKING: nccl(nccl::integer);
    COMM_ID: nccl(nccl::address).python("address", Text).strict(Strictness::Always);
    DEBUG: nccl(nccl::log_level);
    DEBUG_FILE: nccl(nccl::text);
    DEBUG_SUBSYS: nccl(nccl::text);
    HOSTID: nccl(nccl::text).python("host_id", Text);
    IB_DISABLE: nccl(nccl::flag);
    IB_GID_INDEX: nccl(nccl::integer);
    IB_HCA: nccl(nccl::ports);
    IB_PKEY: nccl(nccl::integer);
    IB_RETRY_CNT: nccl(nccl::retry_count);
    IB_SL: nccl(nccl::integer);
    IB_TC: nccl(nccl::integer);
    IB_TIMEOUT: nccl(nccl::ack_timeout);
    MAX_CTAS: nccl(nccl::integer);
    NET: nccl(nccl::text);
    NET_GDR_LEVEL: nccl(nccl::text);
    NET_PLUGIN: nccl(nccl::text).python("net_plugin", Text);
    P2P_DISABLE: nccl(nccl::flag);
    P2P_LEVEL: nccl(nccl::text);
    SHM_DISABLE: nccl(nccl::flag);
    SOCKET_NTHREADS: nccl(nccl::integer);
    SOCKET_IFNAME: nccl(nccl::interfaces).python("interfaces", Text).strict(Strictness::InEnvironment);
}

fn choice<K: Keyword>(text: &str) -> Result<&'static str, String> {
    K::from_name(text).map(K::name)
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;
    use std::path::Path;

    use super::*;

    fn root() -> &'static Path {
        Path::new(concat!(env!("CARGO_MANIFEST_DIR"), "/../.."))
    }

    fn words(text: &str) -> impl Iterator<Item = &str> {
        text.split(|c: char| !c.is_ascii_uppercase() && !c.is_ascii_digit() && c != '_')
    }

    #[test]
    fn the_manual_lists_exactly_these_variables() {
        let manual = std::fs::read_to_string(root().join("docs/usage.md")).unwrap();
        let first_cells =
            manual.lines().filter_map(|line| line.strip_prefix("| `")?.split('|').next());
        let is_name = |word: &&str| word.starts_with("ALLRING_") || word.starts_with("NCCL_");
        let listed: BTreeSet<_> = first_cells.flat_map(words).filter(is_name).collect();
        assert_eq!(listed, ALL.iter().map(|variable| variable.usual_name()).collect());
    }

    #[test]
    fn pythons_type_hints_have_every_keyword() {
        let hints =
            std::fs::read_to_string(root().join("python/allring/_communicator.py")).unwrap();
        for (keyword, _) in ALL.iter().filter_map(|variable| variable.python) {
            assert!(hints.contains(&format!("\n    {keyword}: ")), "{keyword}");
        }
    }

    /// Checks the string literals in the product's source that are a whole name with our prefix.
    fn check_source(path: &Path) {
        let is = |names: &[&str]| names.iter().any(|name| path.ends_with(name));
        if path.is_dir() && !is(&["tests", "benches", "examples", "target"]) {
            path.read_dir().unwrap().for_each(|entry| check_source(&entry.unwrap().path()));
        } else if path.extension().is_some_and(|kind| kind == "rs" || kind == "py") {
            let source = std::fs::read_to_string(path).unwrap();
            for text in source.split("#[cfg(test)]").next().unwrap().split('"') {
                let is_name = text.strip_prefix("ALLRING_").is_some_and(|rest| {
                    rest.starts_with('{') || !rest.is_empty() && words(rest).count() == 1
                });
                assert!(!is_name || ALL.iter().any(|known| known.name == text), "{path:?}: {text}");
            }
        }
    }

    #[test]
    fn every_variable_in_the_source_is_known() {
        for folder in ["crates", "python/src", "python/allring"] {
            check_source(&root().join(folder));
        }
    }

    #[test]
    fn values_are_read_as_nccl_reads_them() {
        for (name, value, plain) in [
            ("NCCL_IB_TC", "0x6A", "106"),
            ("NCCL_IB_TC", "'106;'", "106"),
            ("NCCL_IB_SL", "-1", "-1"),
            ("NCCL_IB_GID_INDEX", "010", "8"),
            ("NCCL_MAX_CTAS", "+16.0", "16"),
            ("NCCL_MAX_CTAS", "99999999999999999999", "99999999999999999999"),
            ("NCCL_IB_DISABLE", "-2", "1"),
            ("NCCL_IB_DISABLE", "true", "true"),
            ("NCCL_IB_TIMEOUT", "50", "0"),
            ("NCCL_IB_RETRY_CNT", "13", "7"),
            ("NCCL_IB_HCA", "^=mlx5_0:1:0:0,mlx5_1::0,b:2;c:1,d:x", "^=mlx5_0:1,mlx5_1,b:2,d:0"),
            ("NCCL_SOCKET_IFNAME", "=ib0:1,eth0", "=ib0,eth0"),
            ("NCCL_COMM_ID", "head", "head:65535"),
            ("NCCL_COMM_ID", "[::1]:5000", "[::1]:5000"),
            ("NCCL_HOSTID", "007", "007"),
        ] {
            let mut spellings = ALL.iter().filter_map(|variable| variable.nccl);
            let syntax = spellings.find(|spelling| spelling.0 == name).unwrap().1;
            assert_eq!(nccl::normalize(syntax, value).as_deref(), Ok(plain), "{name}={value}");
        }
    }
}
