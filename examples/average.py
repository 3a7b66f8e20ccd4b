"""Averages an array at 2 bits per value.

thinwire run -n 4 examples/average.py
"""

import numpy as np

import thinwire as tw

with tw.init() as group:
    x = np.random.default_rng(group.rank).normal(1, 1, 1_000_000).astype(np.float32)
    group.all_reduce(x, op="mean", codec="eden2")
    sent = group.stats()["bytes_sent"]
    print(f"mean {x.mean():.2f}, after sending {sent:,} bytes for an array of {x.nbytes:,}")
