"""Training of the ego-graph network on batches that are balanced with generated anomalies."""

import copy
import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.functional import softplus

from egowatch.config.detector import DetectorSettings
from egowatch.errors import EgowatchError
from egowatch.models.baed.balancing import BatchSample, ClassBalancer
from egowatch.models.baed.batches import GraphBatch
from egowatch.models.baed.curriculum import compute_curriculum_weights, sample_generation_requests
from egowatch.models.baed.generator import EgoGraphGenerator
from egowatch.models.baed.layers import create_torch_rng
from egowatch.models.baed.model import BaedModel
from egowatch.models.baed.network import EgoGraphNetwork
from egowatch.models.baed.pretraining import pretrain_network
from egowatch.models.baed.scaling import FeatureScaler, compute_continuous_mask
from egowatch.models.baed.schedule import TrainingSchedule
from egowatch.models.baed.templates import Templates
from egowatch.models.device import AdaptiveBatchSize, enable_gradients, resolve_device
from egowatch.models.examples import TrainingExamples
from egowatch.models.optimiser import Optimiser, compute_loss_curve
from egowatch.snapshots.ego import EgoGraphs

LEARNING_RATE = 1e-2
REFIT_LEARNING_RATE = 5e-3
# The refit is biased towards the hold-out's period. Reverting this fraction of its weight update
# improves the ranking.
REFIT_REVERT_FRACTION = 0.4
DROPOUT_RATE = 0.2
# Weight decay and feature noise have these values up to `FULL_REGULARISATION_LABELS` labels of the
# minority class. Above that count, they decrease with its inverse square root.
MAX_WEIGHT_DECAY = 1.0
MAX_BASE_NOISE_STD = 0.7
FULL_REGULARISATION_LABELS = 250
CENTRE_NOISE_FACTOR = 3.0  # a generated centre's independent noise, in multiples of `feature_noise`
AVERAGING_STEP_FRACTION = 0.25
# The balancing strength of each round. Balancing until the end overfits the few real anomalies, so
# the strength decreases and the last steps use only real graphs.
BALANCING_STRENGTHS = (1.0, 1.0, 0.75, 0.5, 0.25, 0.0)
REFIT_BALANCING_STRENGTHS = (0.0, 0.0)
MAX_TEMPLATES = 4096
SAMPLES_PER_GENERATED_GRAPH = 16  # on average, each time with new feature noise
MIN_POOL_SIZE = 64
POOL_REVERSE_STEPS = 8
MAX_HOLDOUT_LOSS_EXAMPLES = 1000

# Receives the completed fraction, from 0 to 1.
ProgressCallback = Callable[[float], None]
# Generates a pool of anomalies from its size, the curriculum's progress and the round's balancer.
PoolFactory = Callable[[int, float, ClassBalancer], EgoGraphs]


class BaedTrainer:
    """Trains one network: first without the hold-out, then with it.

    The keys of `summary` are stored with the model and are public.
    """

    @enable_gradients()
    def __init__(
        self,
        examples: TrainingExamples,
        holdout_indices: NDArray[np.int64],
        settings: DetectorSettings,
        previous_model: BaedModel | None,
    ) -> None:
        self._examples, self._holdout_indices, self._settings = examples, holdout_indices, settings
        self._rng = np.random.default_rng(settings.seed)
        self._device = resolve_device(settings.device)
        self._torch_rng = create_torch_rng(self._rng, self._device)
        graphs = examples.graphs
        scaler = FeatureScaler.fit(graphs.features)
        network = EgoGraphNetwork(graphs.feature_keys, scaler, settings.backbone, self._rng)
        self.network = network.to(self._device)
        self._is_warm_start = previous_model is not None and network.copy_weights(
            previous_model.network
        )
        self._generator = copy.deepcopy(previous_model.generator) if previous_model else None
        new_example_count = int(examples.is_new.sum()) if self._is_warm_start else None
        self._schedule = TrainingSchedule.from_graphs(graphs, new_example_count, self._device.type)
        self._batch_size = AdaptiveBatchSize(self._schedule.batch_size)
        training_labels = np.delete(examples.labels, holdout_indices)
        normal_count, anomaly_count = np.bincount(training_labels).tolist()
        minority_count = min(normal_count, anomaly_count)
        self._regularisation_scale = min(
            1.0, math.sqrt(FULL_REGULARISATION_LABELS / minority_count)
        )
        if not self._is_warm_start:
            network.body.output_layer.bias.data.fill_(math.log(anomaly_count / normal_count))
        self._scaled_features = network.scale_features(graphs.features)
        self._continuous_mask = compute_continuous_mask(self._scaled_features)
        self.summary: dict[str, Any] = {
            "warm_start": self._is_warm_start,
            "steps": self._schedule.step_count,
            "batch": self._schedule.batch_size,
            "generated": 0,
            "loss": [],
            "holdout_loss": [],
            "pretrain_loss": [],
            "denoiser_loss": [],
        }

    @property
    def current_model(self) -> BaedModel:
        return BaedModel(self.network, self._generator)

    @enable_gradients()
    def train_without_holdout(self, report_progress: ProgressCallback) -> None:
        """Train on the examples outside the hold-out, and record the hold-out's loss per round."""
        weights = self._examples.recency_weights.astype(np.float64)
        weights[self._holdout_indices] = 0
        holdout_sample = self._rng.permutation(self._holdout_indices)[:MAX_HOLDOUT_LOSS_EXAMPLES]
        holdout_graphs = self._examples.graphs.take(holdout_sample)
        holdout_labels = self._examples.labels[holdout_sample]

        def on_round_end(progress: float) -> None:
            if len(holdout_sample):
                losses = _compute_log_losses(
                    self.network.compute_margins(holdout_graphs), holdout_labels
                )
                self.summary["holdout_loss"].append(round(float(losses.mean()), 5))
            report_progress(progress)

        if self._settings.pretrain and not self._is_warm_start:
            self._pretrain_network(np.flatnonzero(weights))
        self.summary["loss"] = self._run_rounds(
            weights, self._schedule.step_count, LEARNING_RATE, BALANCING_STRENGTHS, on_round_end
        )

    @enable_gradients()
    def refit_with_holdout(self, report_progress: ProgressCallback) -> None:
        """Continue on all examples. The hold-out has double weight, since it is not yet learned."""
        weights = self._examples.recency_weights.astype(np.float64)
        weights[self._holdout_indices] *= 2
        initial_values = [parameter.detach().clone() for parameter in self.network.parameters()]
        self.summary["refit_loss"] = self._run_rounds(
            weights,
            self._schedule.refit_step_count,
            REFIT_LEARNING_RATE,
            REFIT_BALANCING_STRENGTHS,
            report_progress,
        )
        for parameter, initial_value in zip(self.network.parameters(), initial_values, strict=True):
            parameter.detach().lerp_(initial_value, REFIT_REVERT_FRACTION)

    def _pretrain_network(self, graph_indices: NDArray[np.int64]) -> None:
        self.summary["pretrain_loss"] = pretrain_network(
            self.network,
            self._examples.graphs,
            self._scaled_features,
            graph_indices,
            self._schedule.step_count // 4,
            self._batch_size,
            self._rng,
        )

    def _run_rounds(
        self,
        weights: NDArray[np.float64],
        step_count: int,
        peak_learning_rate: float,
        balancing_strengths: tuple[float, ...],
        on_round_end: ProgressCallback,
    ) -> list[float]:
        """Run one round per balancing strength, and return each round's mean loss.

        Every round that uses generated graphs gets a new pool of them.
        """
        labels, augment = self._examples.labels, self._settings.augment
        balancers = [
            ClassBalancer(labels, weights, augment, strength) for strength in balancing_strengths
        ]
        optimiser = Optimiser(
            self.network,
            weight_decay=MAX_WEIGHT_DECAY * self._regularisation_scale,
            averaging_steps=AVERAGING_STEP_FRACTION * step_count,
        )
        pool_count = sum(balancer.generated_fraction > 0 for balancer in balancers)
        generate_pool = self._create_pool_factory(weights) if pool_count else None
        real_graphs, loss_curve = self._examples.graphs, []

        def run_step(
            graphs: EgoGraphs, balancer: ClassBalancer, learning_rate: float, batch_size: int
        ) -> Tensor:
            generated_indices = range(len(real_graphs), len(graphs))
            sample = balancer.sample_batch(batch_size, generated_indices, self._rng)
            loss = self._compute_loss(graphs, sample, balancer)
            optimiser.step(loss, learning_rate)
            return loss.detach()

        warmup_factors = np.arange(1, step_count + 1) / 10
        decay_factors = np.linspace(1, 0.3, step_count)
        learning_rates = peak_learning_rate * np.minimum(warmup_factors, decay_factors)
        for round_index, round_rates in enumerate(np.array_split(learning_rates, len(balancers))):
            balancer, graphs = balancers[round_index], real_graphs
            if generate_pool and balancer.generated_fraction:
                generated_per_batch = balancer.generated_fraction * self._schedule.batch_size
                sample_count = generated_per_batch * len(round_rates)
                pool_size = max(int(sample_count / SAMPLES_PER_GENERATED_GRAPH), MIN_POOL_SIZE)
                pool = generate_pool(pool_size, round_index / max(pool_count - 1, 1), balancer)
                graphs = _append_generated_graphs(real_graphs, pool)
            losses = [
                self._batch_size.retry_on_oom(partial(run_step, graphs, balancer, learning_rate))
                for learning_rate in round_rates.tolist()
            ]
            loss_curve += compute_loss_curve(losses, "the network", point_count=1)
            if round_index == len(balancers) - 1:
                optimiser.apply_averaged_weights()
            on_round_end((round_index + 1) / len(balancers))
        if not all(parameter.isfinite().all() for parameter in self.network.parameters()):
            raise EgowatchError("training the network diverged: its weights are not finite")
        return loss_curve

    def _compute_loss(
        self, graphs: EgoGraphs, sample: BatchSample, balancer: ClassBalancer
    ) -> Tensor:
        batch = GraphBatch.from_graphs(graphs, sample.graph_indices, self._device)
        features = self._scaled_features.index_select(0, batch.feature_row)
        features += self._sample_feature_noise(sample).index_select(0, batch.pool_group)
        projected, body = self.network.projection(features), self.network.body
        readout = body.compute_readout(body.embed_members(projected, batch), batch)
        keep_mask = torch.empty_like(readout).uniform_(generator=self._torch_rng).gt_(DROPOUT_RATE)
        margins = (
            body.apply_head(readout * keep_mask.div_(1 - DROPOUT_RATE)) + balancer.margin_offset
        )
        normal_margins = margins[: sample.normal_count]
        anomaly_margins = margins[sample.normal_count :]
        normal_loss = softplus(normal_margins).sum()
        anomaly_loss = balancer.anomaly_weight * softplus(-anomaly_margins).sum()
        total_weight = len(normal_margins) + balancer.anomaly_weight * len(anomaly_margins)
        return (normal_loss + anomaly_loss) / total_weight

    def _sample_feature_noise(self, sample: BatchSample) -> Tensor:
        """Return Gaussian noise [2B, F], with rows for each graph's centre and its other members.

        All members of a graph share one noise vector. It does not change the centre's deviation
        from the mean, which the network could memorise, so the centre gets a second, independent
        vector. Generated graphs get a larger variance. Counts and flags get no noise, because a
        value that no real node has would identify a graph as generated.
        """
        graph_count, feature_count = len(sample.graph_indices), len(self._continuous_mask)
        noise = self._continuous_mask.new_empty(2, graph_count, feature_count)
        shared_noise, centre_noise = noise.normal_(generator=self._torch_rng)
        base_std = MAX_BASE_NOISE_STD * self._regularisation_scale
        extra_std = self._settings.feature_noise
        extra_centre_std = CENTRE_NOISE_FACTOR * self._regularisation_scale * extra_std
        real_count = graph_count - sample.generated_count
        noise[:, :real_count] *= base_std
        shared_noise[real_count:] *= math.hypot(base_std, extra_std)
        centre_noise[real_count:] *= math.hypot(base_std, extra_centre_std)
        group_noise = torch.stack([shared_noise + centre_noise, shared_noise], 1).flatten(0, 1)
        return group_noise.mul_(self._continuous_mask)

    def _create_pool_factory(self, weights: NDArray[np.float64]) -> PoolFactory:
        """Train the generator on anomalies with positive `weights`, and return a pool factory."""
        anomaly_indices = np.flatnonzero((self._examples.labels == 1) & (weights > 0))
        anomaly_indices = np.sort(self._rng.permutation(anomaly_indices)[:MAX_TEMPLATES])
        anomaly_graphs = self._examples.graphs.take(anomaly_indices)
        templates = Templates(self._examples.graphs, anomaly_indices, self._device)
        generator = self._train_generator(templates)
        embeddings, augment = generator.embed_templates(templates), self._settings.augment

        def generate_pool(pool_size: int, progress: float, balancer: ClassBalancer) -> EgoGraphs:
            template_weights = weights[anomaly_indices]
            if augment == "curriculum" and progress:
                margins = self.network.compute_margins(anomaly_graphs) + balancer.margin_offset
                losses = _compute_log_losses(margins, 1)
                template_weights = template_weights * compute_curriculum_weights(losses, progress)
            requests = sample_generation_requests(augment, template_weights, pool_size, self._rng)
            self.summary["generated"] += pool_size
            return generator.generate_graphs(
                templates, embeddings, requests, self._rng, POOL_REVERSE_STEPS
            )

        return generate_pool

    def _train_generator(self, templates: Templates) -> EgoGraphGenerator:
        """Fine-tune the previous model's generator, or train a new one for more steps."""
        step_count = self._schedule.step_count // (10 if self._generator else 4)
        self._generator = (self._generator or EgoGraphGenerator(self._rng)).to(self._device)
        self.summary["denoiser_loss"] = self._generator.fit(templates, step_count, self._rng)
        return self._generator


def _append_generated_graphs(real_graphs: EgoGraphs, generated_graphs: EgoGraphs) -> EgoGraphs:
    """Concatenate batches that share a feature matrix, so its copy on the device stays valid."""
    without_features = [
        replace(graphs, features=real_graphs.features[:0], node_index=real_graphs.node_index[:0])
        for graphs in (real_graphs, generated_graphs)
    ]
    combined = EgoGraphs.concat(without_features)
    return replace(combined, features=real_graphs.features, node_index=real_graphs.node_index)


def _compute_log_losses(
    margins: NDArray[np.float32], labels: NDArray[np.int8] | int
) -> NDArray[np.float32]:
    losses: NDArray[np.float32] = np.logaddexp(0, (1 - 2 * labels) * margins)
    return losses
