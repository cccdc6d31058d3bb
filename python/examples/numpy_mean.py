"""The mean and spread of data that the ranks hold in parts.

allring run -n 4 -- python numpy_mean.py
"""

import allring
import numpy as np

with allring.Communicator.from_env() as comm:
    samples = np.random.default_rng(comm.rank).normal(3.0, 2.0, 250_000)
    moments = np.array([samples.mean(), np.square(samples).mean()])
    comm.all_reduce(moments, op="avg")
    if comm.rank == 0:
        print(f"mean {moments[0]:.1f}, deviation {np.sqrt(moments[1] - moments[0] ** 2):.1f}")
