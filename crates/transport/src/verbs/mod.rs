//! Links over RDMA reliable connections, on InfiniBand and RoCE.

use crate::Network;

/// Opens the process's RDMA port, or says why none is usable.
pub fn open() -> Result<&'static dyn Network, String> {
    Err("the verbs transport is not built".into())
}
