import pytest

from egowatch.snapshots.amounts import find_amount_column


@pytest.mark.parametrize(
    ("column_names", "expected"),
    [
        (["num_fee_amount", "num_value", "num_amount"], "num_amount"),
        (["num_value", "num_TransactionAmt"], "num_TransactionAmt"),
        (["num_TX_AMOUNT", "num_TX_TIME"], "num_TX_AMOUNT"),
        (["text_amount", "num_evaluated", "num_dreamt"], None),
    ],
)
def test_amount_column_is_chosen_by_the_words_of_its_name(column_names, expected):
    assert find_amount_column(column_names) == expected
