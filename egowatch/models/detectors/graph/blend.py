"""The weighted mean of the network's and the trees' margins, and its probability calibration."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
from numpy.typing import NDArray

Float64Array = NDArray[np.float64]
Margins = NDArray[np.float32]

# Standard deviations of Gaussian priors, centred on `get_prior_network_weight` and on unchanged
# log-odds.
NETWORK_WEIGHT_PRIOR_STD = 0.12
SLOPE_PRIOR_STD = 0.3
OFFSET_PRIOR_STD = 1.0
SLOPE_RANGE = (0.2, 5.0)
# Anomalies are clustered, so a model that misses one cluster has a high hold-out loss. This
# range keeps both models in the blend.
NETWORK_WEIGHT_RANGE = (0.1, 0.7)
# The trees learn from dozens of labels of the minority class, and the network from hundreds.
EQUAL_WEIGHT_MINORITY_COUNT = 250
# The better model differs between periods, so the choice of the network's weight treats a hold-out
# as having at most this many labels of its minority class.
MAX_EFFECTIVE_MINORITY_COUNT = 100
LINEAR_LOG_ODDS_RANGE = (-20.0, 5.0)


@dataclass(frozen=True)
class Blend:
    network_weight: float  # the trees have weight 1 - network_weight
    slope: float
    offset: float

    def compute_probabilities(
        self, network_margins: Margins | None, tree_margins: Margins
    ) -> NDArray[np.float32]:
        """Return probabilities that increase strictly with the blended margin.

        Log-odds outside `LINEAR_LOG_ODDS_RANGE` are compressed so that they do not round to 0 or 1.
        """
        margins = _blend_margins(self.network_weight, network_margins, tree_margins)
        log_odds = self.slope * margins + self.offset
        clipped = log_odds.clip(*LINEAR_LOG_ODDS_RANGE)
        return _apply_sigmoid(clipped + np.arcsinh(log_odds - clipped)).astype(np.float32)

    def to_dict(self) -> dict[str, float]:
        """Return the fields under the keys that model files and the public summary use."""
        return {"share": self.network_weight, "slope": self.slope, "offset": self.offset}

    @classmethod
    def from_dict(cls, values: Mapping[str, float]) -> Self:
        return cls(network_weight=values["share"], slope=values["slope"], offset=values["offset"])


def get_prior_network_weight(minority_count: int) -> float:
    """Return the network's weight before any hold-out, for `minority_count` training labels."""
    return 0.5 * min(1.0, math.sqrt(minority_count / EQUAL_WEIGHT_MINORITY_COUNT))


@dataclass(frozen=True)
class BlendCalibrator:
    """Fits a `Blend` to hold-out labels, which may be few, empty or all of one class."""

    labels: NDArray[np.int8]
    sampling_weights: Float64Array  # inverse sampling probabilities
    prior_offset: float  # the log-odds correction for the sampling of the training labels
    prior_slope: float = 1.0
    prior_network_weight: float = 0.5
    evidence_weights: Float64Array | float = 1.0  # the fraction of a label that each counts as

    def fit(
        self, network_margins: Margins | None, tree_margins: Margins, network_weight: float | None
    ) -> Blend:
        """Return the maximum a posteriori blend. `network_weight` is fixed unless it is None."""
        if network_weight is None:
            candidate_weights = np.linspace(*NETWORK_WEIGHT_RANGE, 13).tolist()
        else:
            candidate_weights = [network_weight]
        minority_count = self._sum_by_class(np.ones(len(self.labels)) * self.evidence_weights).min()
        loss_scale = min(1, MAX_EFFECTIVE_MINORITY_COUNT / minority_count) if minority_count else 0
        candidates = []
        for weight in candidate_weights:
            margins = _blend_margins(weight, network_margins, tree_margins)
            slope, offset, loss = self._fit_platt_scaling(margins)
            z_score = (weight - self.prior_network_weight) / NETWORK_WEIGHT_PRIOR_STD
            cost = loss_scale * loss + z_score**2 / 2
            candidates.append((cost, Blend(round(weight, 2), slope, offset)))
        return min(candidates, key=lambda candidate: candidate[0])[1]

    def refine_blend(
        self,
        blend: Blend,
        row_mask: NDArray[np.bool_],
        network_margins: Margins | None,
        tree_margins: Margins,
    ) -> Blend:
        """Recalibrate `blend` on the rows in `row_mask`, with its own calibration as the prior."""
        calibrator = replace(
            self,
            prior_offset=blend.offset,
            prior_slope=blend.slope,
            evidence_weights=row_mask * np.asarray(self.evidence_weights),
        )
        return calibrator.fit(network_margins, tree_margins, blend.network_weight)

    def _sum_by_class(self, values: Float64Array) -> Float64Array:
        return np.bincount(self.labels, values, minlength=2).astype(np.float64)

    def _get_case_control_terms(self) -> tuple[Float64Array, float]:
        """Return weights with a mean of 1 in each class, and the log-odds that this adds.

        Weighting the rare class down instead would leave it no influence against the priors.
        """
        counts = self._sum_by_class(np.ones(len(self.labels)))
        means = self._sum_by_class(self.sampling_weights) / counts.clip(1)
        shift = math.log(means[0] / means[1]) if counts.all() else -self.prior_offset
        return self.evidence_weights * self.sampling_weights / means[self.labels], shift

    def _fit_platt_scaling(self, margins: Float64Array) -> tuple[float, float, float]:
        """Return the slope, the offset and their regularised log loss, by damped Newton steps."""
        x = np.stack([margins, np.ones_like(margins)])
        weights, shift = self._get_case_control_terms()
        prior_mean = np.array([self.prior_slope, self.prior_offset + shift])
        # Labels of one class carry no information about the slope, so a narrow prior fixes it.
        has_both_classes = self._sum_by_class(weights).all()
        precision = (
            np.array([SLOPE_PRIOR_STD if has_both_classes else 1e-4, OFFSET_PRIOR_STD]) ** -2
        )

        def compute_loss(coefficients: Float64Array) -> float:
            log_odds = coefficients[0] * margins + coefficients[1]
            log_losses = np.logaddexp(0, (1 - 2 * self.labels) * log_odds)
            penalty = precision @ (coefficients - prior_mean) ** 2 / 2
            return float((weights * log_losses).sum() + penalty)

        coefficients, loss = prior_mean, compute_loss(prior_mean)
        for _ in range(30):
            probabilities = _apply_sigmoid(coefficients[0] * margins + coefficients[1])
            residuals = weights * (probabilities - self.labels)
            gradient = (x * residuals).sum(1) + precision * (coefficients - prior_mean)
            curvatures = weights * probabilities * (1 - probabilities)
            hessian = (x[:, None] * (x * curvatures)).sum(2) + np.diag(precision)
            step = np.linalg.solve(hessian, gradient)
            # Clip the slope to its range, then solve for the offset's step at that slope.
            slope = np.clip(coefficients[0] - step[0], *SLOPE_RANGE)
            step[0] = coefficients[0] - slope
            step[1] = (gradient[1] - hessian[0, 1] * step[0]) / hessian[1, 1]
            while (new_loss := compute_loss(coefficients - step)) > loss and np.abs(
                step
            ).max() > 1e-6:
                step /= 2
            coefficients, loss = coefficients - step, new_loss
            if np.abs(step).max() < 1e-3:
                break
        return float(coefficients[0]), float(coefficients[1] - shift), loss


def _blend_margins(
    network_weight: float, network_margins: Margins | None, tree_margins: Margins
) -> Float64Array:
    margins = tree_margins.astype(np.float64)
    if network_margins is None:
        return margins
    return (1 - network_weight) * margins + network_weight * network_margins


def _apply_sigmoid(log_odds: Float64Array) -> Float64Array:
    probabilities: Float64Array = 1 / (1 + np.exp(-log_odds.clip(-700, 700)))
    return probabilities
