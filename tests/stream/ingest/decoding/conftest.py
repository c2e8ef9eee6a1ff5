import json

import pyarrow as pa
import pytest

from egowatch.config.reading import ReadSettings
from egowatch.stream.ingest.decoding.inventory import FieldInventory
from egowatch.stream.ingest.decoding.message_decoder import MessageDecoder


def serialise_value(value):
    if isinstance(value, pa.Table):
        sink = pa.BufferOutputStream()
        with pa.ipc.new_stream(sink, value.schema) as writer:
            writer.write_table(value)
        return sink.getvalue().to_pybytes()
    return json.dumps(value).encode() if isinstance(value, dict) else value


@pytest.fixture(scope="session")
def decode_values():
    """Decodes dicts, Arrow tables and bytes as one batch of messages, with origins "#INDEX"."""

    def decode_batch(*values, table="edges", deserialise_framed=None, field_type=None, **options):
        inventory = FieldInventory(is_live=True)
        if field_type:
            inventory.get_fixed_type = lambda *_: field_type
        message_decoder = MessageDecoder(ReadSettings(**options), deserialise_framed, inventory)
        return message_decoder.decode_messages(
            table, list(map(serialise_value, values)), "#{}".format
        )

    return decode_batch
