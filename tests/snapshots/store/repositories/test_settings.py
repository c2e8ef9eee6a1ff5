import pytest

from egowatch.errors import EgowatchError
from tests.streams import create_store


def test_slice_width_is_immutable(tmp_path):
    with create_store(tmp_path)[0] as store:
        assert store.get_settings({"slice": "24h", "seed": 3}).detector.seed == 3
        with pytest.raises(EgowatchError, match="made with slice 1d"):
            store.get_settings({"slice": "1h"})


def test_label_side_is_stored_but_the_field_mapping_is_not(tmp_path):
    with create_store(tmp_path, label_side="dst", map="src=From")[0] as store:
        reading = store.get_settings().reading
    assert (reading.label_side, reading.map) == ("dst", ())
