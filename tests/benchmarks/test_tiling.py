import pandas as pd
import pytest

from benchmarks.tiling import tile_stream
from egowatch.stream.synthetic import write_payments


@pytest.mark.parametrize("sequential", [False, True])
def test_tiled_copies_have_disjoint_ids(tmp_path, sequential):
    write_payments(tmp_path / "source", accounts=50, days=10)
    tile_stream(tmp_path / "source", tmp_path / "tiled", sequential=sequential)
    for table_name, id_column in (("edges", "event_id"), ("nodes", "id"), ("labels", "id")):
        source = pd.read_parquet(tmp_path / "source" / f"{table_name}.parquet")
        tiled = pd.read_parquet(tmp_path / "tiled" / f"{table_name}.parquet")
        assert set(tiled) == set(source)
        assert len(tiled) == 10 * len(source)
        assert tiled[id_column].nunique() == 10 * source[id_column].nunique()
        assert tiled.ts.max() - source.ts.max() == pd.Timedelta(days=9 * 14 * sequential)
