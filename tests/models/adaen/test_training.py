import pytest
import torch
from msgspec.structs import replace

from egowatch.models.adaen.diffusion import DIFFUSION_STEP_COUNT, Diffusion
from egowatch.models.adaen.recipe import VARIANTS, Recipe
from egowatch.models.adaen.score_model import ScoreModel
from egowatch.models.adaen.training import train_networks

SMALL_PAPER_RECIPE = replace(
    VARIANTS["paper"],
    generator_width=32,
    critic_widths=(32, 32),
    most_steps=150,
    learning_rate=3e-3,
)


@pytest.fixture
def seeded_rng():
    return torch.Generator().manual_seed(0)


def train_on_gaussian_rows(recipe, rng):
    rows = 0.3 * torch.randn(500, 2, generator=rng) + torch.tensor([3.0, -2.0])
    model = ScoreModel(2, recipe, rng)
    train_networks(model, rows, rng, warm_start=False)
    return model, rows


def test_generator_learns_the_training_distribution(seeded_rng):
    model, rows = train_on_gaussian_rows(replace(VARIANTS["default"], epochs=300), seeded_rng)
    generated_rows = model.generator(500, seeded_rng)
    assert torch.dist(generated_rows.mean(dim=0), rows.mean(dim=0)) < 1
    assert generated_rows.std(dim=0).min() > 0.1


def test_wasserstein_loss_moves_generated_mean_towards_training_mean(seeded_rng):
    def compute_mean_distance(**overrides):
        recipe = replace(SMALL_PAPER_RECIPE, generator_pace=0.1, most_steps=60, **overrides)
        model, rows = train_on_gaussian_rows(recipe, seeded_rng)
        return torch.dist(model.generator(500, seeded_rng).mean(dim=0), rows.mean(dim=0))

    assert compute_mean_distance() < 0.6 * compute_mean_distance(generator_loss=False)


def test_gradient_penalty_keeps_critic_slope_near_one(seeded_rng):
    def compute_critic_slope(penalty):
        recipe = replace(
            SMALL_PAPER_RECIPE, generator_loss=False, step_encoding=False, gradient_penalty=penalty
        )
        discriminator = train_on_gaussian_rows(recipe, seeded_rng)[0].discriminator
        hidden = discriminator(torch.tensor([[3.0, -2.0], [0.0, 0.0]]))
        real_logit, generated_logit = discriminator.compute_critic_logits(hidden)
        return (real_logit - generated_logit) / 13**0.5

    assert 0.5 < compute_critic_slope(10.0) < 1.5 < compute_critic_slope(0.0)


def test_denoiser_reconstructs_shifted_rows(seeded_rng):
    model, rows = train_on_gaussian_rows(replace(VARIANTS["default"], epochs=300), seeded_rng)
    reconstructed_rows = model.discriminator.denoiser_head(model.discriminator(rows + 2))
    assert (reconstructed_rows - rows).norm(dim=1).mean() < 0.7


@pytest.mark.parametrize("schedule", ["linear", "quadratic", "sigmoid", "cosine"])
def test_diffusion_preserves_variance_and_intensity_bounds_its_steps(schedule, seeded_rng):
    diffusion = Diffusion(Recipe(schedule=schedule), 3, torch.tensor(0.5))
    rows = torch.randn(5000, 3, generator=seeded_rng)
    diffused_rows, steps = diffusion.diffuse_rows(rows, seeded_rng)
    assert (steps.min(), steps.max()) == (1, DIFFUSION_STEP_COUNT // 2)
    assert diffused_rows.std() == pytest.approx(1, abs=0.03)
    assert diffusion.noise_scales[0] == 0 and (diffusion.noise_scales.diff(dim=0) > 0).all()


@pytest.mark.parametrize("offset", [-100.0, 0.0, 100.0])
def test_intensity_depends_on_critic_margin_and_not_on_its_offset(offset):
    def compute_final_intensity(margin, **overrides):
        diffusion = Diffusion(Recipe(**overrides), 3, torch.tensor(0.5))
        for _ in range(60):
            diffusion.update_intensity(torch.full((4,), offset + margin), torch.full((4,), offset))
        return diffusion.intensity

    assert compute_final_intensity(3.0) == 1
    assert compute_final_intensity(0.1) == 0
    assert compute_final_intensity(3.0, closed_loop=False) == 0.5
