import numpy as np
import pyarrow as pa
from sklearn.metrics import roc_auc_score

from egowatch.models.categories import CategoryEncoding
from egowatch.models.serialisation import deserialise_model, serialise_model


def create_cells(codes):
    return pa.array([f"merchant-{code}" for code in codes])


def test_risky_values_among_thousands_get_the_highest_risk():
    codes = np.random.default_rng(0).integers(3000, size=30_000)
    labels = (codes < 30).astype(np.int8)
    encoding = CategoryEncoding.fit(create_cells(codes), labels, np.ones(len(codes)))
    risks = encoding.encode_cells(create_cells(range(3000)))[:, 1]
    assert risks[:30].min() > 1 >= risks[30:].max()


def test_out_of_fold_codes_do_not_reveal_random_labels():
    rng = np.random.default_rng(0)
    cells, labels = create_cells(rng.integers(2000, size=6000)), rng.random(6000) < 0.2
    arguments = (cells, labels.astype(np.int8), np.ones(6000))
    in_sample_risks = CategoryEncoding.fit(*arguments).encode_cells(cells)[:, 1]
    assert roc_auc_score(labels, in_sample_risks) > 0.8
    assert (
        0.46 < roc_auc_score(labels, CategoryEncoding.encode_out_of_fold(*arguments)[:, 1]) < 0.54
    )


def test_null_is_a_category_and_single_values_are_unseen_after_a_round_trip():
    cells = pa.array([None, None, "a", "a", "once"])
    labels, weights = np.array([1, 1, 0, 0, 0], np.int8), np.array([1, 1, 3, 3, 2])
    arrays = CategoryEncoding.fit(cells, labels, weights).to_arrays("text_shop")
    stored_arrays, _ = deserialise_model(serialise_model(arrays, {}))
    encoding = CategoryEncoding.from_arrays(stored_arrays, "text_shop")
    null, frequent, single, unseen = encoding.encode_cells(pa.array([None, "a", "once", "new"]))
    np.testing.assert_allclose([null[0], frequent[0]], [0.2, 0.6])
    assert null[1] > 1 > frequent[1]
    assert single.tolist() == unseen.tolist() == [0, 1]
    assert encoding.encode_cells(pa.nulls(1)).tolist() == [null.tolist()]
