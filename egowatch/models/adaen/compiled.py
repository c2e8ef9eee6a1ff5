"""Scores and explains rows with a fitted default ADAEN, in a kernel instead of torch.

One row takes microseconds, and its result is bit-identical in any batch. The formulas are those of
`Scaler.scale_rows` and `ScoreModel`.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from egowatch.models.adaen import density, networks, scaling
from egowatch.models.adaen.table_model import TableModel
from egowatch.models.arrays import to_numpy_array
from egowatch.snapshots.kernels.arrays import Array
from egowatch.snapshots.kernels.compilation import inline_kernel, kernel

_COMPONENTS = ["neighbours", "mahalanobis", "marginals", "denoiser", "critic"]
_NUMBER, _MISSING_FLAG, _CATEGORY = range(3)
_COORDINATE_DTYPE = np.dtype(
    [
        ("type", np.int64),
        ("column", np.int64),
        ("lookup_start", np.int64),  # of the values for present and missing, or for each code
        ("centre", np.float64),
        ("inverse_scale", np.float64),
        ("change_penalty", np.float64),
    ]
)
_MAX_FLOAT32 = float(np.finfo(np.float32).max)


class _Parameters(NamedTuple):
    """Matrices are [inputs, outputs]. The last row of a layer's is its bias."""

    coordinates: Array
    lookup: Array
    centre: Array
    axes: Array
    precisions: Array
    prototypes: Array
    bin_scores: Array
    first_layer: Array
    second_layer: Array
    heads: Array  # the denoiser's outputs, then the critic's
    weights: Array  # of `_COMPONENTS`, then the offset


@dataclass(frozen=True)
class CompiledAdaen:
    _parameters: _Parameters
    _buffer_size: int

    @classmethod
    def from_table_model(cls, table_model: TableModel) -> Self:
        model, discriminator = table_model.score_model, table_model.score_model.discriminator
        if model.component_names != _COMPONENTS or not model.recipe.robust_scaling:
            raise ValueError(f"only the default variant can be compiled; got {model.recipe}")
        first_layer = _stack_layer(discriminator.first_layer)
        first_layer[-1] += to_numpy_array(discriminator.step_embedding)[0] @ first_layer[:-1]
        distances = model.distance_scorer
        arrays = [
            *map(to_numpy_array, (distances.centre, distances.axes, distances.precisions)),
            to_numpy_array(distances.prototypes).T,
            to_numpy_array(model.marginal_scorer.bin_scores),
            first_layer,
            _stack_layer(discriminator.second_layer),
            np.hstack(
                [*map(_stack_layer, (discriminator.denoiser_head, discriminator.critic_head))]
            ),
            np.append(to_numpy_array(model.component_weights), float(model.offset)),
        ]
        parameters = _Parameters(
            *_list_coordinates(table_model.scaler),
            *(np.array(array, np.float32, order="C") for array in arrays),
        )
        return cls(parameters, max(max(array.shape) for array in arrays))

    def score_rows(self, values: NDArray[np.float64]) -> NDArray[np.float32]:
        """`values` are the result of `ColumnSchema.encode_table`."""
        return self._evaluate(values, np.empty((0, 0), np.float32))

    def explain_rows(
        self, values: NDArray[np.float64]
    ) -> tuple[NDArray[np.float32], NDArray[np.float32]]:
        """Return the scores, and each column's contribution."""
        contributions = np.zeros(values.shape, np.float32)
        return self._evaluate(values, contributions), contributions

    def _evaluate(self, values: Array, contributions: Array) -> NDArray[np.float32]:
        scores = np.empty(len(values), np.float32)
        buffers = np.empty((10, self._buffer_size), np.float32)
        _evaluate_rows(self._parameters, values, scores, contributions, buffers)
        return scores


def _stack_layer(layer: networks.LinearLayer) -> Array:
    return np.vstack([to_numpy_array(layer.weight).T, to_numpy_array(layer.bias)])


def _list_coordinates(scaler: scaling.Scaler) -> tuple[Array, Array]:
    """Return the coordinates, and the table that the flags and the categories look values up in."""
    flags = to_numpy_array(scaler.missing_flag_values).T
    embeddings = to_numpy_array(scaler.embeddings).transpose(0, 2, 1)
    code_count = embeddings.shape[2]
    embeddings = embeddings.reshape(-1, code_count)[
        to_numpy_array(scaler.nonzero_embedding_indices)
    ]
    coordinates = np.zeros(len(scaler.source_columns), _COORDINATE_DTYPE)
    coordinates["column"] = to_numpy_array(scaler.source_columns)
    counts = [len(scaler.numeric_columns), len(flags), len(embeddings)]
    coordinates["type"] = np.repeat([_NUMBER, _MISSING_FLAG, _CATEGORY], counts)
    lengths = np.repeat([0, 2, code_count], counts)
    coordinates["lookup_start"] = np.cumsum(lengths) - lengths
    numbers = coordinates[: counts[0]]
    numbers["centre"] = to_numpy_array(scaler.centres)
    numbers["inverse_scale"] = 1 / to_numpy_array(scaler.scales)
    numbers["change_penalty"][to_numpy_array(scaler.constant_indices)] = float(
        scaler.constant_column_penalty
    )
    return coordinates, np.concatenate([flags.ravel(), embeddings.ravel()], dtype=np.float32)


@kernel
def _evaluate_rows(
    model: _Parameters, values: Array, scores: Array, contributions: Array, buffers: Array
) -> None:
    """Also add gradient times input to `contributions`, unless it is empty."""
    size, is_explained = len(model.coordinates), len(contributions) > 0
    point, gradient = buffers[0][:size], buffers[1][: size if is_explained else 0]
    for row in range(len(values)):
        score = -np.float64(model.weights[5])
        for index in range(size):
            point[index] = _scale_value(model, index, values[row])
            bin_index = point[index] * density.BINS_PER_UNIT + density.BIN_COUNT / 2
            bin_score = model.bin_scores[index, int(min(max(bin_index, 0), density.BIN_COUNT - 1))]
            score += model.weights[2] * bin_score
            if is_explained:
                contributions[row, model.coordinates[index]["column"]] += (
                    model.weights[2] * bin_score
                )
        score += _score_distances(model, point, gradient, buffers)
        scores[row] = score + _score_networks(model, point, gradient, buffers)
        for index in range(len(gradient)):
            contributions[row, model.coordinates[index]["column"]] += gradient[index] * point[index]


@inline_kernel
def _scale_value(model: _Parameters, index: int, values: Array) -> float:
    coordinate = model.coordinates[index]
    value = values[coordinate["column"]]
    if coordinate["type"] != _NUMBER:
        code = int(value) if coordinate["type"] == _CATEGORY else int(value != value)
        return np.float64(model.lookup[coordinate["lookup_start"] + code])
    z_score = (value - coordinate["centre"]) * coordinate["inverse_scale"]
    if not abs(z_score) > 0:
        return 0.0
    magnitude = min(abs(z_score), _MAX_FLOAT32)
    magnitude += coordinate["change_penalty"] * (magnitude > scaling.ROUNDING_TOLERANCE)
    magnitude /= scaling.LINEAR_RANGE
    asinh = math.log(magnitude + math.sqrt(min(magnitude, scaling.MAX_Z_SCORE) ** 2 + 1))
    return math.copysign(scaling.LINEAR_RANGE * asinh, z_score)


@inline_kernel
def _multiply(inputs: Array, matrix: Array, buffer: Array) -> None:
    """Write `inputs @ matrix` to `buffer`, plus the bias if `matrix` has one more row."""
    width, has_bias = matrix.shape[1], len(matrix) > len(inputs)
    for output in range(width):
        buffer[output] = matrix[len(matrix) - 1, output] if has_bias else np.float32(0)
    for index in range(len(inputs)):
        value = inputs[index]
        for output in range(width):
            buffer[output] += value * matrix[index, output]


@inline_kernel
def _dot(left: Array, right: Array) -> float:
    total = 0.0
    for index in range(len(left)):
        total += np.float64(left[index]) * right[index]
    return total


@inline_kernel
def _score_distances(model: _Parameters, point: Array, gradient: Array, buffers: Array) -> float:
    """Return the weighted `neighbours` and `mahalanobis`, and set `gradient` to theirs."""
    centred, rank = buffers[2][: len(point)], model.axes.shape[1]
    for index in range(len(point)):
        centred[index] = point[index] - model.centre[index]
    projections, squared_norm = buffers[3][:rank], _dot(centred, centred)
    _multiply(centred, model.axes, projections)
    residual_precision = model.precisions[rank] if rank < len(point) else 0.0
    squared_distance = squared_norm * residual_precision
    for axis in range(rank):
        squared_distance += projections[axis] ** 2 * (model.precisions[axis] - residual_precision)
    mahalanobis = math.sqrt(max(squared_distance, 0.0) + density.SQRT_OFFSET)
    # The gradient is `centred` times `radial_factor`, plus the axes times `axis_factors`.
    factor, axis_factors = model.weights[1] / mahalanobis, buffers[4][:rank]
    radial_factor = factor * residual_precision
    for axis in range(rank):
        axis_factors[axis] = (
            factor * projections[axis] * (model.precisions[axis] - residual_precision)
        )

    terms, nearest = buffers[5][: model.prototypes.shape[1]], buffers[6]
    _multiply(projections, model.prototypes, terms)
    for group in range(density.GROUP_COUNT):
        nearest[group] = terms[group]
    for start in range(density.GROUP_COUNT, len(terms), density.GROUP_COUNT):
        for group in range(density.GROUP_COUNT):
            nearest[group] = min(nearest[group], terms[np.uint64(start + group)])
    score, group_weight = model.weights[1] * mahalanobis, model.weights[0] / density.GROUP_COUNT
    for group in range(density.GROUP_COUNT):
        distance = math.sqrt(max(nearest[group] + squared_norm, 0.0) + density.SQRT_OFFSET)
        score += group_weight * distance
        if len(gradient):
            prototype = group
            for candidate in range(group, len(terms), density.GROUP_COUNT):
                prototype = candidate if terms[candidate] == nearest[group] else prototype
            radial_factor += group_weight / distance
            for axis in range(rank):
                axis_factors[axis] += (
                    group_weight / distance * model.prototypes[axis, prototype] / 2
                )
    for index in range(len(gradient)):
        gradient[index] = radial_factor * centred[index] + _dot(axis_factors, model.axes[index])
    return float(score)


@inline_kernel
def _apply_layer(inputs: Array, layer: Array, outputs: Array) -> None:
    _multiply(inputs, layer, outputs)
    for index in range(len(outputs)):
        outputs[index] = max(outputs[index], np.float32(networks.LEAKY_RELU_SLOPE) * outputs[index])


@inline_kernel
def _propagate_gradient(output_gradient: Array, layer: Array, inputs: Array) -> None:
    """Replace the activations `inputs` of `layer` with the gradient before their activation."""
    for index in range(len(inputs)):
        slope = 1.0 if inputs[index] > 0 else networks.LEAKY_RELU_SLOPE
        inputs[index] = slope * _dot(output_gradient, layer[index])


@inline_kernel
def _score_networks(model: _Parameters, point: Array, gradient: Array, buffers: Array) -> float:
    """Return the weighted `denoiser` and `critic`, and add theirs to `gradient`."""
    size = len(point)
    first, second = buffers[7][: len(model.second_layer) - 1], buffers[8][: len(model.heads) - 1]
    outputs = buffers[9][: size + 1]
    _apply_layer(point, model.first_layer, first)
    _apply_layer(first, model.second_layer, second)
    _multiply(second, model.heads, outputs)
    for index in range(size):
        outputs[index] -= point[index]
    error = math.sqrt(_dot(outputs[:size], outputs))
    critic = 1 / (1 + math.exp(np.float64(outputs[size])))
    if len(gradient):
        for index in range(size):
            outputs[index] *= model.weights[3] / max(error, 1e-12)
        outputs[size] = -model.weights[4] * critic * (1 - critic)
        _propagate_gradient(outputs, model.heads, second)
        _propagate_gradient(second, model.second_layer, first)
        for index in range(size):
            gradient[index] += _dot(first, model.first_layer[index]) - outputs[index]
    return float(model.weights[3] * error + model.weights[4] * critic)
