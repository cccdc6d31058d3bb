"""Runs a test's ranks as threads."""

from concurrent.futures import ThreadPoolExecutor

import allring


def on_threads(size, body, **options):
    ranks = allring.Communicator.local(size, **{"timeout": 60} | options)
    with ThreadPoolExecutor(size) as pool:
        return list(pool.map(body, ranks))
