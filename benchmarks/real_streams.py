"""The real event streams under EGOWATCH_DATA, and the replay options of each."""

import os
import sys
from pathlib import Path

REPLAY_OPTIONS = {
    "elliptic_shape": ("--slice", "14d"),
    "bitcoin_otc": ("--slice", "1d", "--label-delay", "7d"),
    "eth_phishing": ("--slice", "7d", "--label-delay", "7d"),
}
PAYMENT_OPTIONS = {
    name: ("--map", "label=label", *options.split())
    for name, options in {
        "handbook": "--entity card=src --entity terminal=dst --segment 14d --label-delay 7d"
        " --alert-budget 100/1d",
        "sparkov": "--entity card=src --entity merchant=dst --segment 30d --label-delay 30d"
        " --alert-budget 7/1d",
        "amlsim": "--segment 14d --label-delay 14d --alert-budget 20/1d",
    }.items()
}
"""The options of the simulated streams in `payments/`, whose edges each have a label."""


def get_stream_directory(stream_name: str, group: str = "streams") -> Path:
    if "EGOWATCH_DATA" not in os.environ:
        sys.exit("EGOWATCH_DATA is not set: set it to the directory of the real data sets")
    return Path(os.environ["EGOWATCH_DATA"], group, stream_name)
