"""A Faust agent that decodes each edge into a Record. Prints its CPU seconds for the edges.

python faust_agent.py BOOTSTRAP TOPIC EDGE_COUNT
"""

import os
import sys
import time

import faust


class Edge(faust.Record):
    src: str
    dst: str
    ts: float
    amount: float


def main(bootstrap: str, topic: str, edge_count: str) -> None:
    app = faust.App("faust-peer", broker=f"kafka://{bootstrap}", web_enabled=False)

    @app.agent(app.topic(topic, value_type=Edge))
    async def consume_edges(edges: faust.StreamT[Edge]) -> None:
        async for index, _ in edges.enumerate():
            if index == 0:
                start_time = time.process_time()
            elif index == int(edge_count):
                print("\n", time.process_time() - start_time, file=sys.__stdout__, flush=True)
                os._exit(0)

    sys.argv[1:] = ["--quiet", "worker"]
    app.main()


if __name__ == "__main__":
    main(*sys.argv[1:])
