"""The diffusion model that is trained on real anomalies and generates similar ego-graphs."""

from functools import partial
from typing import ClassVar

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from egowatch.config.detector import DetectorSettings
from egowatch.models.baed import diffusion
from egowatch.models.baed.curriculum import GenerationRequests, sample_generation_requests
from egowatch.models.baed.denoiser import Denoiser, GraphConstraints, GuidanceEncoder
from egowatch.models.baed.layers import Rng, create_torch_rng
from egowatch.models.baed.stored_keys import StoredKeys
from egowatch.models.baed.templates import TemplateBucket, Templates
from egowatch.models.device import AdaptiveBatchSize, enable_gradients, resolve_device, to_device
from egowatch.models.optimiser import Optimiser, compute_loss_curve
from egowatch.snapshots.ego import EgoGraphs

DEFAULT_REVERSE_STEPS = 16
LEARNING_RATE = 1e-2
GUIDANCE_DROPOUT = 0.1
# Batch sizes are in pairs of members, because a graph's cost is quadratic in its member count.
TRAINING_BATCH_PAIRS = {"cpu": 12_000, "cuda": 250_000}
INFERENCE_BATCH_PAIRS = {"cpu": 100_000, "cuda": 32_000_000}


class EgoGraphGenerator(nn.Module):
    STORED_KEYS: ClassVar[StoredKeys] = {"encoder": "encoder", "denoiser": "denoiser"}

    def __init__(self, rng: Rng) -> None:
        super().__init__()
        self.encoder = GuidanceEncoder(rng)
        self.denoiser = Denoiser(rng)

    @property
    def device(self) -> torch.device:
        return self.denoiser.output_layer.weight.device

    def fit(self, templates: Templates, step_count: int, rng: Rng) -> list[float]:
        """Train the encoder and the denoiser jointly. Return the loss curve, in nats per edge."""
        optimiser = Optimiser(self, weight_decay=0.01, averaging_steps=step_count / 10)
        torch_rng = create_torch_rng(rng, self.device)
        batch_size = AdaptiveBatchSize(TRAINING_BATCH_PAIRS[self.device.type])

        def run_step(bucket: TemplateBucket, pair_count: int) -> Tensor:
            max_graph_count = 4 * bucket.template_count + 8
            graph_count = int(np.clip(pair_count // bucket.padded_size**2, 1, max_graph_count))
            rows = rng.integers(bucket.template_count, size=graph_count)
            loss = self._compute_loss(*bucket.get_batch(rows), torch_rng)
            optimiser.step(loss, LEARNING_RATE)
            return loss.detach()

        losses = [
            batch_size.retry_on_oom(partial(run_step, templates.buckets[bucket_index]))
            for bucket_index in rng.choice(templates.bucket_indices, step_count)
        ]
        optimiser.apply_averaged_weights()
        return compute_loss_curve(losses, "the ego-graph generator")

    @torch.no_grad()
    def embed_templates(self, templates: Templates) -> Tensor:
        """Return each template's guidance embedding."""

        def embed_batch(bucket: TemplateBucket, rows: slice) -> Tensor:
            constraints, clean = bucket.get_batch(np.arange(rows.start, rows.stop))
            embeddings: Tensor = self.encoder(clean, constraints)
            return embeddings

        batch_embeddings = [
            embeddings
            for bucket in templates.buckets
            for embeddings in self._create_batch_size(bucket).map_batches(
                bucket.template_count, partial(embed_batch, bucket)
            )
        ]
        inverse_order = np.argsort(np.argsort(templates.bucket_indices, kind="stable"))
        return torch.cat(batch_embeddings).index_select(0, to_device(inverse_order, self.device))

    @torch.no_grad()
    def generate_graphs(
        self,
        templates: Templates,
        embeddings: Tensor,
        requests: GenerationRequests,
        rng: Rng,
        reverse_step_count: int = DEFAULT_REVERSE_STEPS,
    ) -> EgoGraphs:
        """Return one graph per request, with its template's members and features and new edges.

        `embeddings` has each template's guidance embedding.
        """
        torch_rng = create_torch_rng(rng, self.device)
        guide_embeddings = embeddings[to_device(requests.guide_indices, self.device)]
        guidance = guide_embeddings.sum(1) / max(guide_embeddings.shape[1], 1)

        def sample_edges(
            bucket: TemplateBucket, request_indices: NDArray[np.int64], batch_slice: slice
        ) -> NDArray[np.int64]:
            """Return one row (request, source, target) per edge."""
            template_indices = requests.template_indices[request_indices[batch_slice]]
            constraints, clean = bucket.get_batch(templates.bucket_rows[template_indices])
            batch_requests = to_device(request_indices[batch_slice], self.device)
            predict_edges = partial(
                self.denoiser, constraints=constraints, guidance=guidance[batch_requests]
            )
            adjacency, logits = diffusion.sample_graphs(
                predict_edges, torch.zeros_like(clean), reverse_step_count, torch_rng
            )
            edges = _add_missing_parent_edges(adjacency, logits, constraints, torch_rng).nonzero()
            edges[:, 0] = batch_requests[edges[:, 0]]
            return edges.numpy(force=True)

        edge_batches = [np.zeros((0, 3), np.int64)]
        request_buckets = templates.bucket_indices[requests.template_indices]
        for bucket_index, bucket in enumerate(templates.buckets):
            request_indices = np.flatnonzero(request_buckets == bucket_index)
            edge_batches += self._create_batch_size(bucket).map_batches(
                len(request_indices), partial(sample_edges, bucket, request_indices)
            )
        return templates.build_graphs(requests.template_indices, np.concatenate(edge_batches))

    def _create_batch_size(self, bucket: TemplateBucket) -> AdaptiveBatchSize:
        graph_cost = bucket.padded_size * (bucket.padded_size + 16)
        return AdaptiveBatchSize(INFERENCE_BATCH_PAIRS[self.device.type] // graph_cost)

    def _compute_loss(
        self, constraints: GraphConstraints, clean: Tensor, torch_rng: torch.Generator
    ) -> Tensor:
        uniform_draws = clean.new_empty(3, len(clean), 1).uniform_(generator=torch_rng)
        time_draw, mixing_draw, dropout_draw = uniform_draws
        timestep = (time_draw[:, 0] * diffusion.TIMESTEP_COUNT).floor() + 1
        time = timestep / diffusion.TIMESTEP_COUNT
        noisy = diffusion.add_noise(clean, time, torch_rng)
        embeddings = self.encoder(clean, constraints)
        # Sampling uses mixed embeddings or no guidance, so training must include both.
        mixed_embeddings = embeddings.lerp(embeddings.roll(1, 0), mixing_draw.square() * 0.75)
        guidance = mixed_embeddings * (dropout_draw > GUIDANCE_DROPOUT)
        logits = self.denoiser(noisy, time, constraints, guidance)
        graph_losses = diffusion.TIMESTEP_COUNT * diffusion.compute_step_loss(
            logits, clean, noisy, timestep
        )
        return graph_losses.sum() / clean.sum().clamp(min=1)


def _add_missing_parent_edges(
    adjacency: Tensor, logits: Tensor, constraints: GraphConstraints, torch_rng: torch.Generator
) -> Tensor:
    """Sample one edge, in either direction, for each member with no edge to the previous hop."""
    padded_size, hop = adjacency.shape[1], constraints.hop
    # These are [B, n, 2n]: each member's outgoing edges, then its incoming edges.
    parent_mask = (hop[:, :, 1:] @ hop[:, :, :2].mT).repeat(1, 1, 2)
    incident_edges = torch.cat([adjacency, adjacency.mT], 2)
    lacks_parent = (parent_mask.amax(2) > (incident_edges * parent_mask).amax(2))[:, :, None]
    gumbel_noise = -torch.empty_like(parent_mask).exponential_(generator=torch_rng).log()
    perturbed_logits = torch.cat([logits, logits.mT], 2) + gumbel_noise
    perturbed_logits.masked_fill_(parent_mask == 0, -torch.inf)
    new_edges = torch.zeros_like(parent_mask).scatter_(
        2, perturbed_logits.argmax(2, keepdim=True), lacks_parent.float()
    )
    connected = adjacency + new_edges[:, :, :padded_size] + new_edges[:, :, padded_size:].mT
    # The kernels of `GraphBatch` have no bounds checks, so no edge may refer to padding.
    return connected * constraints.allowed_edges > 0


def generate_similar_graphs(
    anomalies: EgoGraphs, graph_count: int, settings: DetectorSettings, training_steps: int = 400
) -> tuple[EgoGraphs, NDArray[np.int64]]:
    """Train a generator on `anomalies`. Return `graph_count` graphs and their template indices.

    The graphs have their templates' features unchanged, because feature noise is added only while
    the network trains. There are no network losses here, so `curriculum` equals `average`.
    """
    rng, device = np.random.default_rng(settings.seed), resolve_device(settings.device)
    with enable_gradients():
        templates = Templates(anomalies, np.arange(len(anomalies)), device)
        generator = EgoGraphGenerator(rng).to(device)
        generator.fit(templates, training_steps, rng)
        requests = sample_generation_requests(
            settings.augment, np.ones(len(anomalies)), graph_count, rng
        )
        graphs = generator.generate_graphs(
            templates, generator.embed_templates(templates), requests, rng
        )
    return graphs, requests.template_indices
