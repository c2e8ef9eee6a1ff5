import numpy as np
import pyarrow as pa

from egowatch.snapshots.events import concat_tables


def build_narrow_table(row_count):
    return pa.table({"slice": np.zeros(row_count, np.int64), "num_amount": np.ones(row_count)})


def build_wide_table(name_prefix):
    fields = {f"num_{name_prefix}{index}": [None, float(index)] for index in range(4000)}
    return pa.table({"slice": [0, 0], "num_amount": [1.0, 1.0]} | fields)


def test_rare_columns_over_cell_limit_are_packed_into_context_column():
    table = concat_tables(
        [concat_tables([build_wide_table("a"), build_narrow_table(40_000)]), build_wide_table("b")]
    )
    assert table.column_names == ["slice", "num_amount", "context_rare_fields"]
    assert len(table) == 40_004 and not table["num_amount"].null_count
    first_context, second_context = table["context_rare_fields"].drop_null().to_pylist()
    assert first_context == table["context_rare_fields"][1].as_py()
    assert first_context.split(", ") == [f"a{index}={index}.0" for index in range(4000)]
    assert second_context.startswith("b0=0.0, b1=1.0")


def test_rare_columns_within_cell_limit_are_kept():
    assert concat_tables([build_wide_table("a"), build_narrow_table(10)]).num_columns == 4002
    rare_table = pa.table({"slice": [0], "num_rare": [1.0]})
    assert "num_rare" in concat_tables([rare_table, *[build_narrow_table(4000)] * 200]).column_names
