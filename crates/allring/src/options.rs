//! The choices for a communicator that a program makes in code.

use std::fmt;
use std::path::PathBuf;
use std::time::Duration;

use allring_base::variables::{self, Variable};

use crate::{Algorithm, CancelToken, Transport};

/// Choices for a communicator. Whatever is not set here comes from the variable named with it.
#[derive(Clone, Default)]
#[must_use]
pub struct Options {
    values: Vec<(Variable, OptionValue)>,
    pub(crate) cancel: Option<CancelToken>,
    pub(crate) cuda_device: Option<usize>,
    pub(crate) hold_failed_streams: Option<bool>,
}

/// What an option sets in place of a variable.
#[doc(hidden)]
#[derive(Clone, Debug)]
pub enum OptionValue {
    /// As it would be typed in the variable.
    Text(String),
    Time(Duration),
    Path(PathBuf),
}

impl Options {
    /// Nothing set.
    pub fn new() -> Self {
        Self::default()
    }

    /// Uses only this transport for host memory (`ALLRING_TRANSPORT`). All ranks must agree.
    pub fn transport(self, transport: Transport) -> Self {
        self.set(variables::TRANSPORT, OptionValue::Text(transport.to_string()))
    }

    /// Uses this algorithm for every collective that has it (`ALLRING_ALGO`). All ranks must agree.
    pub fn algorithm(self, algorithm: Algorithm) -> Self {
        self.set(variables::ALGO, OptionValue::Text(algorithm.to_string()))
    }

    /// With `false`, float reductions may use any order and round partial results
    /// (`ALLRING_REPRODUCIBLE`). All ranks must agree, and still get the same bits.
    pub fn reproducible(self, reproducible: bool) -> Self {
        self.set(variables::REPRODUCIBLE, OptionValue::Text(reproducible.to_string()))
    }

    /// How long init or one call may wait for live peers (`ALLRING_TIMEOUT`). The default is 10
    /// minutes, and [`Duration::MAX`] means for ever.
    pub fn timeout(self, timeout: Duration) -> Self {
        self.set(variables::TIMEOUT, OptionValue::Time(timeout))
    }

    /// The silence after which a peer counts as dead (`ALLRING_PEER_TIMEOUT`). The default is 30 s.
    pub fn peer_timeout(self, timeout: Duration) -> Self {
        self.set(variables::PEER_TIMEOUT, OptionValue::Time(timeout))
    }

    /// The `host:port` at which rank 0 will listen (`NCCL_COMM_ID`). With it, each rank can make its own
    /// [`UniqueId`](crate::UniqueId), so none has to be passed around. Beyond loopback it needs a
    /// [key](Self::job_key). An empty address means none, whatever the variable says.
    pub fn address(self, address: impl Into<String>) -> Self {
        self.set(variables::COMM_ID, OptionValue::Text(address.into()))
    }

    /// A secret that every rank must have (`ALLRING_JOB_KEY`). It guards an [`address`](Self::address), and makes
    /// an id useless to others. `"none"` lets ranks meet at an address with no secret.
    pub fn job_key(self, key: impl Into<String>) -> Self {
        self.set(variables::JOB_KEY, OptionValue::Text(key.into()))
    }

    /// Encrypts and authenticates all traffic over TCP (`ALLRING_ENCRYPT`), and uses no other network. All ranks
    /// must agree. Shared memory is not encrypted.
    pub fn encrypt(self, encrypt: bool) -> Self {
        self.set(variables::ENCRYPT, OptionValue::Text(encrypt.to_string()))
    }

    /// Says that a rank which dies will be started again (`ALLRING_REJOIN`). Init then waits for its replacement,
    /// where it would fail. See [`Communicator::recover`](crate::Communicator::recover).
    pub fn rejoin(self, rejoin: bool) -> Self {
        self.set(variables::REJOIN, OptionValue::Text(rejoin.to_string()))
    }

    /// The network interfaces to listen on (`NCCL_SOCKET_IFNAME`): name prefixes such as `"eth,ib"`,
    /// after `^` to exclude them and `=` to match whole names. Data is spread over all that a list includes.
    pub fn interfaces(self, filter: impl Into<String>) -> Self {
        self.set(variables::SOCKET_IFNAME, OptionValue::Text(filter.into()))
    }

    /// How many TCP connections make a link, up to 8 (`ALLRING_TCP_STREAMS`). The default is one for each 25 Gbit/s
    /// of each of the chosen [interfaces](Self::interfaces). Two ranks use the larger of their numbers, and at least one for
    /// each thread that moves their data.
    pub fn tcp_streams(self, streams: usize) -> Self {
        self.set(variables::TCP_STREAMS, OptionValue::Text(streams.to_string()))
    }

    /// The network between hosts (`NCCL_NET`): `"Socket"`, `"IB"` or the name of a plugin. If it cannot be used,
    /// init warns and takes the next best.
    pub fn net(self, name: impl Into<String>) -> Self {
        self.set(variables::NET, OptionValue::Text(name.into()))
    }

    /// An NCCL network plugin to use between hosts, by its name or path (`NCCL_NET_PLUGIN`).
    pub fn net_plugin(self, name: impl Into<String>) -> Self {
        self.set(variables::NET_PLUGIN, OptionValue::Text(name.into()))
    }

    /// The `host:port` of an aggregator, which all-reduce uses where that is faster (`ALLRING_SWITCH`). All ranks
    /// must have the same one, or none.
    pub fn switch(self, address: impl Into<String>) -> Self {
        self.set(variables::SWITCH, OptionValue::Text(address.into()))
    }

    /// The aggregator's secret (`ALLRING_SWITCH_KEY`).
    pub fn switch_key(self, key: impl Into<String>) -> Self {
        self.set(variables::SWITCH_KEY, OptionValue::Text(key.into()))
    }

    /// `"exact"`, or `"switchml"` for fixed point, which changes the bits of float sums (`ALLRING_SWITCH_MODE`).
    /// All ranks must agree.
    pub fn switch_mode(self, mode: impl Into<String>) -> Self {
        self.set(variables::SWITCH_MODE, OptionValue::Text(mode.into()))
    }

    /// This host's identity (`NCCL_HOSTID`). Ranks with different identities never share memory.
    pub fn host_id(self, id: impl Into<String>) -> Self {
        self.set(variables::HOSTID, OptionValue::Text(id.into()))
    }

    /// A file to which every rank adds its calls, as a timeline that Perfetto opens (`ALLRING_TRACE`).
    pub fn trace(self, file: impl Into<PathBuf>) -> Self {
        self.set(variables::TRACE, OptionValue::Path(file.into()))
    }

    /// A token that cancels init, and afterwards every call of the communicator.
    pub fn cancel_token(self, token: &CancelToken) -> Self {
        Self { cancel: Some(token.clone()), ..self }
    }

    /// The GPU for calls on [CUDA buffers](crate::Buffers::cuda), by its number in this process. Init fails
    /// if CUDA or that GPU is missing. Ranks may share a GPU.
    pub fn cuda_device(self, ordinal: usize) -> Self {
        Self { cuda_device: Some(ordinal), ..self }
    }

    /// The most blocks, and so multiprocessors, that a CUDA call takes (`NCCL_MAX_CTAS`). Ranks that work
    /// together use the lowest of their limits. A group that both sends and receives takes at least two.
    pub fn max_cuda_blocks(self, blocks: usize) -> Self {
        self.set(variables::MAX_CTAS, OptionValue::Text(blocks.to_string()))
    }

    /// With `false`, init returns at once and goes on in the background (`NCCL_COMM_BLOCKING`). See
    /// [`Communicator::state`](crate::Communicator::state).
    pub fn blocking(self, blocking: bool) -> Self {
        self.set(variables::COMM_BLOCKING, OptionValue::Text(blocking.to_string()))
    }

    /// By default a CUDA call that fails holds its stream, so that no later kernel reads its output, until this
    /// rank revokes, aborts, shrinks or synchronises the communicator. If nobody has by the
    /// [peer timeout](Self::peer_timeout), the program's next CUDA call fails.
    ///
    /// A program that means to recover passes `false`, which releases the stream at once. It must then
    /// [`check`](crate::Communicator::check) the communicator before it uses a result.
    pub fn hold_failed_streams(self, hold: bool) -> Self {
        Self { hold_failed_streams: Some(hold), ..self }
    }

    #[doc(hidden)]
    pub fn set(mut self, variable: Variable, value: OptionValue) -> Self {
        self.values.retain(|known| known.0 != variable);
        self.values.push((variable, value));
        self
    }

    pub(crate) fn get(&self, variable: Variable) -> Option<&OptionValue> {
        self.values.iter().find(|known| known.0 == variable).map(|known| &known.1)
    }
}

/// Leaves out the keys.
impl fmt::Debug for Options {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut shown = f.debug_struct("Options");
        for (variable, value) in self.values.iter().filter(|known| !known.0.is_secret) {
            shown.field(variable.name, value);
        }
        shown
            .field("cuda_device", &self.cuda_device)
            .field("hold_failed_streams", &self.hold_failed_streams)
            .finish_non_exhaustive()
    }
}
