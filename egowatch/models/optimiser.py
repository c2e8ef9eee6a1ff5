"""AdamW with gradient clipping and a moving average of the weights."""

import torch
from torch import Tensor, nn
from torch.nn.utils import parameters_to_vector, vector_to_parameters
from torch.optim.adamw import adamw

from egowatch.errors import EgowatchError


class Optimiser:
    """Stores a module's weights in one vector, so a step is a few kernels with no device sync.

    It calls the functional `adamw` because `torch.optim.AdamW` imports torch's compiler, which
    takes seconds.
    """

    def __init__(
        self,
        module: nn.Module,
        *,
        weight_decay: float = 0.0,
        averaging_steps: float = 1.0,
        betas: tuple[float, float] = (0.9, 0.99),
    ) -> None:
        self._parameters = list(module.parameters())
        self._weights = parameters_to_vector(self._parameters).detach()
        vector_to_parameters(self._weights, self._parameters)
        self._averaged_weights = self._weights.clone()
        self._first_moment = torch.zeros_like(self._weights)
        self._second_moment = torch.zeros_like(self._weights)
        self._device_step_count = self._weights.new_zeros(())
        self._weight_decay, self._betas = weight_decay, betas
        self._averaging_steps = max(averaging_steps, 1.0)
        self._step_count = 0

    def step(self, loss: Tensor, learning_rate: float) -> None:
        """Update the weights from the gradient of `loss`, clipped to a norm of 1."""
        # The autograd graph is small, so dispatching it to the device's thread is slower.
        with torch.autograd.set_multithreading_enabled(False):
            gradients = torch.autograd.grad(loss, self._parameters, materialize_grads=True)
        flat_gradient = parameters_to_vector(gradient.contiguous() for gradient in gradients)
        flat_gradient /= flat_gradient.norm().clamp(min=1.0)
        adamw(
            [self._weights],
            [flat_gradient],
            [self._first_moment],
            [self._second_moment],
            [],
            [self._device_step_count],
            fused=True,
            amsgrad=False,
            beta1=self._betas[0],
            beta2=self._betas[1],
            lr=learning_rate,
            weight_decay=self._weight_decay,
            eps=1e-8,
            maximize=False,
        )
        self._step_count += 1
        self._averaged_weights.lerp_(
            self._weights, 1 / min(self._step_count, self._averaging_steps)
        )

    def apply_averaged_weights(self) -> None:
        """Set the module's weights to their average over about the last `averaging_steps` steps."""
        self._weights.copy_(self._averaged_weights)


def compute_loss_curve(losses: list[Tensor], model_name: str, point_count: int = 10) -> list[float]:
    """Return the mean of `losses` over up to `point_count` equal intervals of steps.

    This synchronises with the device, and raises an error if any loss is not finite.
    """
    step_losses = torch.stack(losses).cpu()
    if not step_losses.isfinite().all():
        raise EgowatchError(f"training {model_name} diverged: its loss is not finite")
    intervals = step_losses.tensor_split(min(point_count, len(step_losses)))
    return [round(interval.mean().item(), 5) for interval in intervals]
