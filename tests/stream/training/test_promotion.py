import numpy as np
import pytest
from sklearn.metrics import average_precision_score

from egowatch.stream.training.promotion import decide_promotion

GENERATOR = np.random.default_rng(0)
LABELS = (GENERATOR.random(1500) < 0.1).astype(np.int8)
STRONG_SCORES, OTHER_STRONG_SCORES, WEAK_SCORES = (
    (separation * LABELS + GENERATOR.normal(size=1500)).round(1) for separation in (2, 2, 0.5)
)


@pytest.mark.parametrize(
    ("candidate_scores", "baseline_scores", "is_promoted"),
    [
        (STRONG_SCORES, WEAK_SCORES, True),
        (WEAK_SCORES, STRONG_SCORES, False),
        (STRONG_SCORES, OTHER_STRONG_SCORES, True),
        (STRONG_SCORES, STRONG_SCORES, True),
    ],
)
def test_only_a_significant_auprc_loss_rejects_the_candidate(
    candidate_scores, baseline_scores, is_promoted
):
    decision = decide_promotion(LABELS, candidate_scores, baseline_scores)
    assert decision.promoted == is_promoted
    expected_auprc = average_precision_score(LABELS, candidate_scores)
    assert f"AUPRC {expected_auprc:.3f} against" in decision.reason


def test_candidate_is_promoted_if_there_are_too_few_labels():
    decision = decide_promotion(LABELS[:30], WEAK_SCORES[:30], STRONG_SCORES[:30])
    assert decision.promoted
    assert "too few" in decision.reason


def test_significant_loss_below_the_minimum_does_not_reject_the_candidate():
    baseline_scores = LABELS.astype(np.float32)
    candidate_scores = baseline_scores.copy()
    candidate_scores[np.flatnonzero(LABELS == 0)[0]] = 1
    assert decide_promotion(LABELS, candidate_scores, baseline_scores).promoted
