"""Quix Streams decoding edges and counting them per window. Prints its CPU seconds for the edges.

python quix_windows.py BOOTSTRAP TOPIC EDGE_COUNT
"""

import itertools
import os
import sys
import time

from quixstreams import Application


def main(bootstrap: str, topic: str, edge_count: str) -> None:
    app = Application(
        bootstrap,
        consumer_group="quix-peer",
        auto_offset_reset="earliest",
        use_changelog_topics=False,
        loglevel="WARNING",
    )
    edge_indices, start_time = itertools.count(), 0.0

    def count_edge(_: object) -> None:
        nonlocal start_time
        index = next(edge_indices)
        if index == 0:
            start_time = time.process_time()
        elif index == int(edge_count):
            print(time.process_time() - start_time, flush=True)
            os._exit(0)

    edges = app.topic(topic, timestamp_extractor=lambda edge, *_: int(edge["ts"] * 1000))
    app.dataframe(edges).update(count_edge).tumbling_window(60_000).count().final()
    app.run()


if __name__ == "__main__":
    main(*sys.argv[1:])
