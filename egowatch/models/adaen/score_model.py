"""The networks and density scorers of ADAEN, combined into one score per scaled row."""

import torch
from torch import Tensor, nn

from egowatch.models.adaen.density import DistanceScorer, MarginalScorer
from egowatch.models.adaen.networks import Discriminator, Generator
from egowatch.models.adaen.recipe import Recipe, ScoreComponent
from egowatch.models.adaen.stored_tensors import prefix_keys

_FOLD_COUNT = 4
_MAX_CALIBRATION_ROWS_PER_FOLD = 2500
_MAD_TO_STD = 1.2533  # a normal distribution's standard deviation over its mean absolute deviation
_MIN_COMPONENT_SCALE = 0.1


class ScoreModel(nn.Module):
    """The score is a weighted sum of the components in `recipe.parts`, each standardised."""

    intensity: Tensor  # of the diffusion
    component_weights: Tensor
    offset: Tensor

    def __init__(self, coordinate_count: int, recipe: Recipe, rng: torch.Generator) -> None:
        super().__init__()
        self.recipe = recipe
        self.component_names = [name for name, _ in recipe.parts]
        self.generator = Generator(coordinate_count, recipe, rng)
        self.discriminator = Discriminator(coordinate_count, recipe, rng)
        create_zeros = self.generator.attribute_bias.new_zeros
        self.distance_scorer = DistanceScorer(create_zeros(coordinate_count))
        self.marginal_scorer = MarginalScorer(create_zeros(coordinate_count))
        density_components = set(self.component_names) - {"critic", "denoiser"}
        self._density_scorers = (
            (self.distance_scorer, self.marginal_scorer) if density_components else ()
        )
        self.register_buffer("intensity", create_zeros(()) + recipe.intensity)
        self.register_buffer("component_weights", create_zeros(len(recipe.parts)))
        self.register_buffer("offset", create_zeros(()))

    def forward(self, rows: Tensor) -> Tensor:
        return self._compute_components(rows) @ self.component_weights - self.offset

    def calibrate_scores(self, rows: Tensor, rng: torch.Generator) -> Tensor:
        """Fit the density scorers, `component_weights` and `offset`. Return held-out scores.

        `rows` must be shuffled. A density scorer underestimates the scores of its own training
        rows, so each fold is scored after fitting on the other folds.
        """
        row_folds = torch.arange(len(rows), device=rows.device) % _FOLD_COUNT
        fold_components = []
        for fold in range(min(_FOLD_COUNT, len(rows))):
            self._fit_density_scorers(rows[row_folds != fold], rng)
            holdout_rows = rows[fold::_FOLD_COUNT][:_MAX_CALIBRATION_ROWS_PER_FOLD]
            fold_components.append(self._compute_components(holdout_rows))
        self._fit_density_scorers(rows, rng)
        components = torch.cat(fold_components)
        medians = components.median(dim=0).values
        mean_deviations = (components - medians).abs().mean(dim=0)
        scales = (_MAD_TO_STD * mean_deviations).clamp_min(_MIN_COMPONENT_SCALE)
        recipe_weights = components.new_tensor([weight for _, weight in self.recipe.parts])
        self.component_weights = recipe_weights / scales
        self.offset = medians @ self.component_weights
        return components @ self.component_weights - self.offset

    def compute_contributions(self, rows: Tensor) -> Tensor:
        """Return each coordinate's contribution to the score of each row.

        The baseline row is the origin and the score is approximately a distance from it, so
        gradient times input approximately sums to the score. The `marginals` component has no
        gradient, but is already a sum over coordinates.
        """
        (gradient,) = torch.autograd.grad(self(rows.requires_grad_()).sum(), rows)
        contributions = gradient * rows.detach()
        if "marginals" in self.component_names:
            weight = self.component_weights[self.component_names.index("marginals")]
            contributions += weight * self.marginal_scorer.score_coordinates(rows)
        return contributions

    def get_stored_tensors(self) -> dict[str, Tensor]:
        """Return every parameter and buffer, not copied, by its key in a model file."""
        return {
            "intensity": self.intensity,
            "weights": self.component_weights,
            "offset": self.offset,
            **prefix_keys("generator", self.generator.get_stored_tensors()),
            **prefix_keys("discriminator", self.discriminator.get_stored_tensors()),
            **prefix_keys("distances", self.distance_scorer.get_stored_tensors()),
            **prefix_keys("marginals", self.marginal_scorer.get_stored_tensors()),
        }

    def _fit_density_scorers(self, rows: Tensor, rng: torch.Generator) -> None:
        for scorer in self._density_scorers:
            scorer.fit(rows, rng)

    def _compute_components(self, rows: Tensor) -> Tensor:
        """Return the unweighted [rows, components] scores, in the order of `component_names`."""
        components: dict[ScoreComponent, Tensor] = {}
        for scorer in self._density_scorers:
            components |= scorer(rows)
        hidden = self.discriminator(rows)
        logits = self.discriminator.compute_critic_logits(hidden)
        # When combined with other components the critic is bounded (Eq. 21), because it
        # extrapolates arbitrarily far from the training rows.
        components["critic"] = -logits if len(self.component_names) == 1 else torch.sigmoid(-logits)
        if "denoiser" in self.component_names:
            components["denoiser"] = (rows - self.discriminator.denoiser_head(hidden)).norm(dim=1)
        return torch.stack([components[name] for name in self.component_names], dim=1)
