"""Averages the prices of feed.cpp."""

import numpy as np
from ringshard import channel

TICK = np.dtype([("id", "u8"), ("price", "f8"), ("symbol", "S8")])

with channel.Broadcast("market", types={1: TICK}).receiver() as ticks:
    print("mean", np.mean([tick["price"] for tick in ticks]))
