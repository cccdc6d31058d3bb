"""Hands rank 0's id to the others through PyTorch's store.

A store can outlive a group, and a whole attempt of an elastic job, so a fixed key could hold a
stale id. Each rank instead asks under a random name, and rank 0 answers until all have confirmed.
"""

import secrets
import time

from torch._C._distributed_c10d import Store

from .. import _native
from .._errors import make

LONGEST_PAUSE = 0.02


def share_id(store: Store, prefix: str, rank: int, size: int, seconds: float | None) -> bytes:
    if rank > 0:
        store.set(f"{prefix}/asks/{rank}", question := secrets.token_hex(16))
        round_name, id = store.get(f"{prefix}/answers/{question}").decode().split()
        store.set(f"{prefix}/asks/{rank}", round_name)
        return bytes.fromhex(id)

    own, round_name, start = _native.unique_id({}), secrets.token_hex(16), time.monotonic()
    answered: set[str] = set()

    def has_confirmed(peer: int) -> bool:
        key = f"{prefix}/asks/{peer}"
        question = store.get(key).decode() if store.check([key]) else None
        if question and question != round_name and question not in answered:
            answered.add(question)
            store.set(f"{prefix}/answers/{question}", f"{round_name} {own.hex()}")
        return question == round_name

    missing = list(range(1, size))
    while missing := [peer for peer in missing if not has_confirmed(peer)]:
        waited = time.monotonic() - start
        if seconds is not None and waited > seconds:
            text = f"init timed out after {seconds} s, waiting for ranks {missing} to join"
            raise make("Timeout", text, 0, missing)
        time.sleep(min(waited / 4, LONGEST_PAUSE))
    return own
