"""JAX's collectives, on memory from XLA's pool."""

import os

import jax
import numpy as np
from common import RANK, SIZE, assert_allring_ran
from jax import lax
from jax.sharding import Mesh, NamedSharding, PartitionSpec

os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
address = f"{os.environ['MASTER_ADDR']}:{os.environ['MASTER_PORT']}"
jax.distributed.initialize(address, SIZE, RANK, [0], coordinator_bind_address=address)
mesh, rows = Mesh(np.array(jax.devices()), ("ranks",)), PartitionSpec("ranks")
rotation = [(rank, (rank + 1) % SIZE) for rank in range(SIZE)]

# Each has a call on one rank's array, and its result from the arrays of all.
CHECKS = {
    "psum": (lambda x: lax.psum(x, "ranks"), lambda all: all.sum(0)),
    "all_gather": (lambda x: lax.all_gather(x, "ranks"), lambda all: all),
    "psum_scatter": (lambda x: lax.psum_scatter(x, "ranks"), lambda all: all.sum(0)[RANK]),
    "all_to_all": (lambda x: lax.all_to_all(x, "ranks", 0, 0), lambda all: all[:, RANK]),
    "ppermute": (lambda x: lax.ppermute(x, "ranks", rotation), lambda all: all[RANK - 1]),
}
random = np.random.default_rng(0)
for name, (call, expected) in CHECKS.items():
    mapped = jax.shard_map(
        lambda x, call=call: call(x[0])[None], mesh=mesh, in_specs=rows, out_specs=rows
    )
    compiled = jax.jit(mapped)
    for count in (5, 300_000, 300_000):
        data = random.standard_normal((SIZE, SIZE, count), np.float32)
        sharded = jax.make_array_from_callback(
            data.shape, NamedSharding(mesh, rows), data.__getitem__
        )
        np.testing.assert_array_equal(
            np.asarray(compiled(sharded).addressable_data(0))[0], expected(data)
        )
    print(f"{name}: right")
assert_allring_ran()
jax.distributed.shutdown()
