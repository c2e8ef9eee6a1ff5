"""Joint and per-coordinate density scores of scaled rows. Both are fitted without gradients."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from egowatch.models.adaen.recipe import ScoreComponent

_MAX_RANK = 16  # principal axes; all remaining dimensions share one variance
_TRIMMED_FRACTION = 0.15  # the farthest rows may be anomalies, so the axes are fitted without them
_MIN_VARIANCE = 0.5  # per coordinate; without it, whitening lets a rare flag outweigh any number
_RIDGE = 0.03
GROUP_COUNT, _GROUP_SIZE = 16, 24
SQRT_OFFSET = 0.05  # the square root would amplify rounding errors near zero

_HISTOGRAM_LIMIT, BINS_PER_UNIT = 12, 8  # the bins cover [-limit, limit]
_SKEW_LIMIT = 2  # the skew term is constant outside [-limit, limit]
BIN_COUNT = 2 * _HISTOGRAM_LIMIT * BINS_PER_UNIT + 1


class DistanceScorer(nn.Module):
    """Computes two score components, both distances in the basis of the principal axes.

    `neighbours` is the distance to the nearest of `_GROUP_SIZE` training rows, averaged over
    `GROUP_COUNT` random groups. Most groups contain no anomaly, so a few anomalous training rows
    cannot mask similar rows. `mahalanobis` detects rows that violate a correlation.
    """

    centre: Tensor
    axes: Tensor
    precisions: Tensor
    prototypes: Tensor

    def __init__(self, template_row: Tensor) -> None:
        """`template_row` has the shape, dtype and device of one input row."""
        super().__init__()
        coordinate_count = len(template_row)
        rank = min(coordinate_count, _MAX_RANK)
        create_zeros = template_row.new_zeros
        self.register_buffer("centre", torch.zeros_like(template_row))
        self.register_buffer("axes", create_zeros(coordinate_count, rank))
        self.register_buffer("precisions", create_zeros(rank + 1))
        self.register_buffer("prototypes", create_zeros(_GROUP_SIZE * GROUP_COUNT, rank + 1))

    def fit(self, rows: Tensor, rng: torch.Generator) -> None:
        norms = rows.norm(dim=1)
        inliers = rows[norms <= norms.quantile(1 - _TRIMMED_FRACTION, interpolation="higher")]
        self.centre = inliers.mean(dim=0)
        self.axes, variances = _compute_principal_axes(
            inliers - self.centre, self.axes.shape[1], rng
        )
        self.precisions = 1 / (variances + _RIDGE + 0.5 * rows.shape[1] / len(rows))
        sort_keys = rows.new_empty(len(rows), GROUP_COUNT).uniform_(generator=rng)
        groups = sort_keys.topk(min(_GROUP_SIZE, -(-len(rows) // 2)), dim=0).indices
        prototype_indices = groups[torch.arange(_GROUP_SIZE) % len(groups)].flatten()
        projections = (rows[prototype_indices] - self.centre) @ self.axes
        # |x - p|^2 = |x|^2 + (x, 1) . (-2p, |p|^2), so one matrix product covers every prototype p.
        squared_norms = projections.square().sum(dim=1, keepdim=True)
        self.prototypes = torch.cat([-2 * projections, squared_norms], dim=1)

    def forward(self, rows: Tensor) -> dict[ScoreComponent, Tensor]:
        centred_rows = rows - self.centre
        projections = centred_rows @ self.axes
        squared_norms = torch.linalg.vector_norm(centred_rows, dim=1).square()
        squared_projections = projections.square()
        squared_mahalanobis = squared_projections @ self.precisions[:-1]
        if projections.shape != rows.shape:
            squared_residuals = squared_norms - squared_projections.sum(dim=1)
            squared_mahalanobis = squared_mahalanobis + squared_residuals * self.precisions[-1]
        prototype_terms = self.prototypes @ F.pad(projections, (0, 1), value=1.0).T
        nearest_terms = prototype_terms.view(_GROUP_SIZE, GROUP_COUNT, len(rows)).amin(dim=0)
        group_distances = _compute_stable_sqrt(nearest_terms + squared_norms)
        return {
            "neighbours": group_distances.mean(dim=0),
            "mahalanobis": _compute_stable_sqrt(squared_mahalanobis),
        }

    def get_stored_tensors(self) -> dict[str, Tensor]:
        return {
            "centre": self.centre,
            "axes": self.axes,
            "precisions": self.precisions,
            "prototypes": self.prototypes,
        }


class MarginalScorer(nn.Module):
    """Scores each coordinate independently, by the negative log of a smoothed histogram.

    A skew term raises the scores on the side of the longer tail, where anomalies are more frequent.
    """

    bin_scores: Tensor  # [coordinates, bins]

    def __init__(self, template_row: Tensor) -> None:
        """`template_row` has the shape, dtype and device of one input row."""
        super().__init__()
        self.register_buffer("bin_scores", template_row.new_zeros(len(template_row), BIN_COUNT))

    def fit(self, rows: Tensor, rng: torch.Generator) -> None:
        bin_indices = self._compute_bin_indices(rows).flatten()
        counts = torch.bincount(bin_indices, minlength=self.bin_scores.numel())
        grid = torch.arange(BIN_COUNT, dtype=rows.dtype, device=rows.device) / BINS_PER_UNIT
        bandwidth = 0.6 * len(rows) ** -0.2
        bin_distances = (grid[:, None] - grid) / bandwidth
        # The heavy tails of Student's t kernel keep the scores of empty bins finite and monotonic.
        smoothing_kernel = (1 + bin_distances.square() / 3) ** -2
        density = counts.view(-1, BIN_COUNT).to(rows.dtype) @ smoothing_kernel
        deviations = rows - rows.mean(dim=0)
        skewness = deviations.pow(3).mean(dim=0) / (deviations.square().mean(dim=0) ** 1.5 + 1e-6)
        clamped_bin_centres = (grid - _HISTOGRAM_LIMIT).clamp(-_SKEW_LIMIT, _SKEW_LIMIT)
        skew_term = torch.tanh(2 * skewness)[:, None] * clamped_bin_centres
        self.bin_scores = (density.amax(dim=1, keepdim=True) / density).log() + skew_term

    def forward(self, rows: Tensor) -> dict[ScoreComponent, Tensor]:
        return {"marginals": self.score_coordinates(rows).sum(dim=1)}

    def score_coordinates(self, rows: Tensor) -> Tensor:
        bin_indices = self._compute_bin_indices(rows).flatten()
        return self.bin_scores.flatten().index_select(0, bin_indices).view_as(rows)

    def get_stored_tensors(self) -> dict[str, Tensor]:
        return {"surprise": self.bin_scores}

    def _compute_bin_indices(self, rows: Tensor) -> Tensor:
        """Return the index of each value of `rows` in the flattened `bin_scores`."""
        offsets = torch.arange(0, self.bin_scores.numel(), BIN_COUNT, device=rows.device).int()
        bins = rows.detach().mul(BINS_PER_UNIT).add_(BIN_COUNT / 2).clamp_(0, BIN_COUNT - 1)
        return bins.int().add_(offsets)


def _compute_stable_sqrt(squared_distances: Tensor) -> Tensor:
    return (squared_distances.clamp_min(0) + SQRT_OFFSET).sqrt()


def _compute_principal_axes(rows: Tensor, rank: int, rng: torch.Generator) -> tuple[Tensor, Tensor]:
    """Return `rank` principal axes of the centred `rows`, and `rank + 1` variances.

    The last variance is the mean over the remaining dimensions. Subspace iteration never forms the
    covariance matrix, so the time is linear in the number of coordinates.
    """
    variances = rows.square().mean(dim=0)
    variance_padding = (_MIN_VARIANCE - variances).clamp_min(0)

    def multiply_by_covariance(basis: Tensor) -> Tensor:
        return rows.T @ (rows @ basis) / len(rows) + variance_padding[:, None] * basis

    coordinate_count = rows.shape[1]
    basis = torch.linalg.qr(rows.new_empty(coordinate_count, rank).normal_(generator=rng)).Q
    for _ in range(4 if rank < coordinate_count else 0):
        basis = torch.linalg.qr(multiply_by_covariance(basis)).Q
    eigenvalues, eigenvectors = torch.linalg.eigh(basis.T @ multiply_by_covariance(basis))
    total_variance = (variances + variance_padding).sum()
    residual_variance = (total_variance - eigenvalues.sum()) / max(coordinate_count - rank, 1)
    return basis @ eigenvectors, torch.cat([eigenvalues, residual_variance[None]]).clamp_min(0)
