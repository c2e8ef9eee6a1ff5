"""Gaussian diffusion of generated rows, and feedback control of its intensity.

See Eq. 12-14 and 22-25 of the paper.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from egowatch.models.adaen.recipe import NoiseSchedule, Recipe

DIFFUSION_STEP_COUNT = 100
_MIN_BETA, _MAX_BETA = 1e-4, 0.02
_TARGET_RESPONSE = 0.6
_INTENSITY_INCREMENT = 0.01
_MIN_COORDINATES_FOR_COSINE = 20  # with fewer, the default schedule is linear

_SCHEDULE_FUNCTIONS: dict[NoiseSchedule, Callable[[Tensor], Tensor]] = {
    "linear": lambda time: time,
    "quadratic": lambda time: time.square(),
    "sigmoid": lambda time: torch.sigmoid(12 * time - 6),
    "cosine": lambda time: 1 - torch.cos(torch.pi * time / 2),
}


class Diffusion:
    """The forward diffusion process.

    `intensity` is a device tensor, updated in place, so training never synchronises with a GPU.
    """

    def __init__(self, recipe: Recipe, coordinate_count: int, intensity: Tensor) -> None:
        self.recipe = recipe
        self.intensity = intensity
        schedule = recipe.schedule or (
            "linear" if coordinate_count < _MIN_COORDINATES_FOR_COSINE else "cosine"
        )
        steps = torch.arange(DIFFUSION_STEP_COUNT + 1, dtype=torch.float32, device=intensity.device)
        time = steps / DIFFUSION_STEP_COUNT
        progress = _SCHEDULE_FUNCTIONS[schedule](time)
        beta = (_MIN_BETA + progress * (_MAX_BETA - _MIN_BETA)) * (time > 0)
        alpha_bar = torch.cumprod(1 - beta, dim=0)[:, None]
        self.signal_scales, self.noise_scales = alpha_bar.sqrt(), (1 - alpha_bar).sqrt()

    def diffuse_rows(self, rows: Tensor, rng: torch.Generator) -> tuple[Tensor, Tensor]:
        """Diffuse each row to a random step. Return the diffused rows and their steps."""
        max_step = self.intensity * (DIFFUSION_STEP_COUNT if self.recipe.diffusion else 0)
        steps = rows.new_empty(len(rows)).uniform_(generator=rng).mul_(max_step).ceil_().long()
        noise = torch.empty_like(rows).normal_(generator=rng)
        return self.signal_scales[steps] * rows + self.noise_scales[steps] * noise, steps

    def update_intensity(self, real_logits: Tensor, generated_logits: Tensor) -> None:
        """Raise `intensity` if the critic separates real from generated rows easily, else lower it.

        A critic's offset is arbitrary, so its logits are centred on the midpoint of the two means.
        """
        if self.recipe.closed_loop:
            midpoint = (real_logits.mean() + generated_logits.mean()) / 2
            response = torch.sigmoid(real_logits - midpoint).mean()
            self.intensity += _INTENSITY_INCREMENT * torch.sign(response - _TARGET_RESPONSE)
            self.intensity.clamp_(0, 1)
