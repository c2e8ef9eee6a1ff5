"""The generator and the discriminator of ADAEN (Eq. 1-11 and 15-20).

Weight initialisation and dropout use an explicit `rng`; torch's layers would use the global one.
"""

from typing import cast

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from egowatch.models.adaen.diffusion import DIFFUSION_STEP_COUNT
from egowatch.models.adaen.recipe import Recipe
from egowatch.models.adaen.stored_tensors import prefix_keys

LEAKY_RELU_SLOPE = 0.2


class LinearLayer(nn.Module):
    def __init__(self, input_width: int, output_width: int, rng: torch.Generator) -> None:
        super().__init__()
        bound = input_width**-0.5
        self.weight = _create_uniform_parameter((output_width, input_width), bound, rng)
        self.bias = _create_uniform_parameter((output_width,), bound, rng)

    def forward(self, inputs: Tensor) -> Tensor:
        return F.linear(inputs, self.weight, self.bias)

    def get_stored_tensors(self) -> dict[str, Tensor]:
        return {"weight": self.weight, "bias": self.bias}


class EncoderLayer(nn.Module):
    """Eq. 5-10. A row is one token, so attention reduces to its value and output projections."""

    def __init__(self, recipe: Recipe, rng: torch.Generator) -> None:
        super().__init__()
        width = recipe.generator_width
        self.recipe = recipe
        self.value_projection = LinearLayer(width, width, rng)
        self.output_projection = LinearLayer(width, width, rng)
        self.feedforward_input = LinearLayer(width, 2 * width, rng)
        self.feedforward_output = LinearLayer(2 * width, width, rng)

    def forward(self, hidden: Tensor, rng: torch.Generator) -> Tensor:
        if self.recipe.attention:
            attention_output = self.output_projection(self.value_projection(hidden))
            hidden = self._add_and_normalise(hidden, attention_output)
        dropout_rate = self.recipe.generator_dropout
        activations = _apply_dropout(F.gelu(self.feedforward_input(hidden)), dropout_rate, rng)
        update = _apply_dropout(self.feedforward_output(activations), dropout_rate, rng)
        return self._add_and_normalise(hidden, update)

    def get_stored_tensors(self) -> dict[str, Tensor]:
        return {
            **prefix_keys("values", self.value_projection.get_stored_tensors()),
            **prefix_keys("mix", self.output_projection.get_stored_tensors()),
            **prefix_keys("expand", self.feedforward_input.get_stored_tensors()),
            **prefix_keys("contract", self.feedforward_output.get_stored_tensors()),
        }

    def _add_and_normalise(self, hidden: Tensor, update: Tensor) -> Tensor:
        return F.layer_norm(hidden + update if self.recipe.residual else update, hidden.shape[1:])


class Generator(nn.Module):
    """Generates [row_count, coordinate_count] rows from Gaussian noise."""

    def __init__(self, coordinate_count: int, recipe: Recipe, rng: torch.Generator) -> None:
        super().__init__()
        width = recipe.generator_width
        self.recipe = recipe
        self.input_layer = LinearLayer(recipe.latent, width, rng)
        self.embedding_layer = LinearLayer(width, width, rng)
        self.attribute_bias = _create_uniform_parameter((width,), 0.1, rng)
        encoder_layers = [EncoderLayer(recipe, rng) for _ in range(recipe.encoder_layers)]
        self.encoder_layers = nn.ModuleList(encoder_layers)
        self.output_layer = LinearLayer(width, coordinate_count, rng)

    def forward(self, row_count: int, rng: torch.Generator) -> Tensor:
        recipe = self.recipe
        noise = self.attribute_bias.new_empty(row_count, recipe.latent).normal_(generator=rng)
        hidden = F.batch_norm(self.input_layer(noise), None, None, training=True)
        hidden = F.leaky_relu(hidden, LEAKY_RELU_SLOPE)
        hidden = _apply_dropout(hidden, recipe.generator_dropout, rng)
        hidden = embedding = F.layer_norm(self.embedding_layer(hidden), hidden.shape[1:])
        if recipe.attribute_bias:
            hidden = hidden + self.attribute_bias
        for layer in self.encoder_layers:
            hidden = layer(hidden, rng)
        rows: Tensor = self.output_layer(hidden + embedding if recipe.residual else hidden)
        return rows

    def get_stored_tensors(self) -> dict[str, Tensor]:
        tensors = {
            "attributes": self.attribute_bias,
            **prefix_keys("lift", self.input_layer.get_stored_tensors()),
            **prefix_keys("represent", self.embedding_layer.get_stored_tensors()),
            **prefix_keys("emit", self.output_layer.get_stored_tensors()),
        }
        for index, layer in enumerate(self.encoder_layers):
            tensors |= prefix_keys(
                f"layers.{index}", cast(EncoderLayer, layer).get_stored_tensors()
            )
        return tensors


class Discriminator(nn.Module):
    """Two shared hidden layers with two heads: a critic, high on real rows, and a denoiser."""

    def __init__(self, coordinate_count: int, recipe: Recipe, rng: torch.Generator) -> None:
        super().__init__()
        first_width, second_width = recipe.critic_widths
        self.recipe = recipe
        self.step_embedding = _create_uniform_parameter(
            (DIFFUSION_STEP_COUNT + 1, coordinate_count), 0.05, rng
        )
        self.first_layer = LinearLayer(coordinate_count, first_width, rng)
        self.second_layer = LinearLayer(first_width, second_width, rng)
        self.critic_head = LinearLayer(second_width, 1, rng)
        self.denoiser_head = LinearLayer(second_width, coordinate_count, rng)

    def forward(
        self, rows: Tensor, steps: Tensor | None = None, rng: torch.Generator | None = None
    ) -> Tensor:
        """Return the hidden activations of `rows` [B, coordinates] at diffusion `steps` [B].

        `steps` defaults to 0. Dropout is applied only if `rng` is passed.
        """
        hidden = rows
        if self.recipe.step_encoding:
            embedding = self.step_embedding
            hidden = hidden + (embedding[0] if steps is None else F.embedding(steps, embedding))
        for layer in (self.first_layer, self.second_layer):
            hidden = F.leaky_relu_(layer(hidden), LEAKY_RELU_SLOPE)
            hidden = _apply_dropout(hidden, self.recipe.critic_dropout, rng)
        return hidden

    def compute_critic_logits(self, hidden: Tensor) -> Tensor:
        return self.critic_head.forward(hidden)[:, 0]

    def get_stored_tensors(self) -> dict[str, Tensor]:
        return {
            "step_embedding": self.step_embedding,
            **prefix_keys("first", self.first_layer.get_stored_tensors()),
            **prefix_keys("second", self.second_layer.get_stored_tensors()),
            **prefix_keys("critic", self.critic_head.get_stored_tensors()),
            **prefix_keys("denoiser", self.denoiser_head.get_stored_tensors()),
        }


def _create_uniform_parameter(
    shape: tuple[int, ...], bound: float, rng: torch.Generator
) -> nn.Parameter:
    tensor = torch.empty(shape, dtype=torch.float32, device=rng.device)
    return nn.Parameter(tensor.uniform_(-bound, bound, generator=rng))


def _apply_dropout(activations: Tensor, rate: float, rng: torch.Generator | None) -> Tensor:
    if rng is None or not rate:
        return activations
    mask = torch.empty_like(activations).uniform_(generator=rng).ge_(rate)
    return activations * mask.div_(1 - rate)
