"""Reads each file in a directory under CPU and memory limits, and prints its errors as JSON."""

import json
import resource
import sys
from pathlib import Path

from egowatch.config.reading import ReadSettings
from egowatch.errors import EgowatchError
from egowatch.stream.ingest.decoding.message_decoder import MessageDecoder
from egowatch.stream.ingest.sources import open_source


def read_error_messages(path):
    try:
        if path.suffix == ".message":
            batches = [
                MessageDecoder(ReadSettings()).decode_messages("edges", [path.read_bytes()], str)
            ]
        else:
            batches = open_source(path, ReadSettings()).read_batches()
        return " ".join(
            reason for events in batches for reason in events.rejects["reason"].to_pylist()
        )
    except EgowatchError as error:
        return str(error)


if __name__ == "__main__":
    resource.setrlimit(resource.RLIMIT_CPU, (20, 20))
    resource.setrlimit(resource.RLIMIT_DATA, (1 << 30, 1 << 30))
    paths = Path(sys.argv[1]).iterdir()
    print(json.dumps({path.name: read_error_messages(path) for path in paths}))
