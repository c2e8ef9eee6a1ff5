"""Trains the discriminator and the generator alternately (Eq. 28-35)."""

import torch
from torch import Tensor
from torch.nn import functional as F

from egowatch.models.adaen.diffusion import Diffusion
from egowatch.models.adaen.score_model import ScoreModel
from egowatch.models.optimiser import Optimiser

_MIN_TRAINING_STEPS = 32
_WARM_START_STEP_DIVISOR = 4
_MIN_NOISE_SCALE, _MAX_NOISE_SCALE = 0.2, 5.0
_MAX_INPUT_MAGNITUDE = 20.0  # clipping stops an extreme training row from dominating the gradient


def train_networks(model: ScoreModel, rows: Tensor, rng: torch.Generator, warm_start: bool) -> None:
    """Train for a fixed number of steps, because early stopping on AUROC would require labels."""
    recipe = model.recipe
    steps_for_epochs = recipe.epochs * len(rows) // recipe.batch
    step_count = min(recipe.most_steps, max(_MIN_TRAINING_STEPS, steps_for_epochs))
    step_count //= _WARM_START_STEP_DIVISOR if warm_start else 1
    diffusion = Diffusion(recipe, rows.shape[1], model.intensity)
    losses = _AdversarialLosses(model, diffusion, rng)
    discriminator_optimiser = Optimiser(model.discriminator, betas=recipe.betas)
    generator_optimiser = Optimiser(model.generator, betas=recipe.betas)
    batches = torch.randint(
        len(rows), (step_count, recipe.batch), generator=rng, device=rows.device
    )
    for step_index, row_indices in enumerate(batches):
        learning_rate = recipe.learning_rate * (1 - step_index / step_count if recipe.decay else 1)
        real_rows = rows[row_indices].clamp_(-_MAX_INPUT_MAGNITUDE, _MAX_INPUT_MAGNITUDE)
        generated_rows, diffusion_steps = diffusion.diffuse_rows(
            model.generator(recipe.batch, rng), rng
        )
        discriminator_loss = losses.compute_discriminator_loss(
            real_rows, generated_rows.detach(), diffusion_steps
        )
        discriminator_optimiser.step(discriminator_loss, learning_rate)
        if recipe.generator_loss:
            generator_loss = losses.compute_generator_loss(generated_rows, diffusion_steps)
            generator_optimiser.step(generator_loss, learning_rate * recipe.generator_pace)


class _AdversarialLosses:
    def __init__(self, model: ScoreModel, diffusion: Diffusion, rng: torch.Generator) -> None:
        self.recipe = model.recipe
        self.discriminator = model.discriminator
        self.diffusion = diffusion
        self.rng = rng

    def compute_generator_loss(self, generated_rows: Tensor, diffusion_steps: Tensor) -> Tensor:
        return -self._compute_logits(generated_rows, diffusion_steps).mean()

    def compute_discriminator_loss(
        self, real_rows: Tensor, generated_rows: Tensor, diffusion_steps: Tensor
    ) -> Tensor:
        """Return the loss of Eq. 29, and update the diffusion intensity.

        Only `generated_rows` are diffused; `real_rows` are at step 0.
        """
        logits = self._compute_logits(
            torch.cat([real_rows, generated_rows]),
            torch.cat([torch.zeros_like(diffusion_steps), diffusion_steps]),
        )
        real_logits, generated_logits = logits.chunk(2)
        self.diffusion.update_intensity(real_logits.detach(), generated_logits.detach())
        if self.recipe.critic_loss == "logistic":
            loss = (F.softplus(-real_logits) + F.softplus(generated_logits)).mean()
        else:
            loss = (generated_logits - real_logits).mean()
        if self.recipe.gradient_penalty:
            penalty = self._compute_gradient_penalty(real_rows, generated_rows, diffusion_steps)
            loss = loss + self.recipe.gradient_penalty * penalty
        if "denoiser" in dict(self.recipe.parts):
            loss = loss + self._compute_denoising_loss(real_rows)
        return loss

    def _compute_logits(self, rows: Tensor, diffusion_steps: Tensor) -> Tensor:
        hidden = self.discriminator(rows, diffusion_steps, self.rng)
        return self.discriminator.compute_critic_logits(hidden)

    def _compute_gradient_penalty(
        self, real_rows: Tensor, generated_rows: Tensor, diffusion_steps: Tensor
    ) -> Tensor:
        """Eq. 30-33: the critic's gradient norm should be 1 between real and generated rows."""
        real_weights = self._sample_uniform_per_row(real_rows)
        interpolated_rows = torch.lerp(generated_rows, real_rows, real_weights).requires_grad_()
        interpolated_steps = ((1 - real_weights[:, 0]) * diffusion_steps).long()
        logits = self._compute_logits(interpolated_rows, interpolated_steps)
        (gradient,) = torch.autograd.grad(logits.sum(), interpolated_rows, create_graph=True)
        gradient_norms: Tensor = torch.linalg.vector_norm(gradient, dim=1)
        return (gradient_norms - 1).square().mean()

    def _compute_denoising_loss(self, real_rows: Tensor) -> Tensor:
        """The denoiser is not conditioned on the noise scale, which is unknown when scoring."""
        exponents = self._sample_uniform_per_row(real_rows)
        noise_scales = _MIN_NOISE_SCALE * (_MAX_NOISE_SCALE / _MIN_NOISE_SCALE) ** exponents
        noise = torch.empty_like(real_rows).normal_(generator=self.rng)
        hidden = self.discriminator(real_rows + noise_scales * noise, None, self.rng)
        return F.smooth_l1_loss(self.discriminator.denoiser_head(hidden), real_rows)

    def _sample_uniform_per_row(self, rows: Tensor) -> Tensor:
        return rows.new_empty(len(rows), 1).uniform_(generator=self.rng)
