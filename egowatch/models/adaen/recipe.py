"""The hyperparameters of ADAEN. Each variant and each ablation is a `Recipe`."""

from typing import Literal

from msgspec import Struct, field

NoiseSchedule = Literal["linear", "quadratic", "sigmoid", "cosine"]
ScoreComponent = Literal["critic", "denoiser", "neighbours", "mahalanobis", "marginals"]


class Recipe(Struct, frozen=True, kw_only=True):
    """The architecture, training and scoring settings. Defaults and equations are the paper's.

    The fields are public keyword arguments. Each field's `name` is its key in model files.
    """

    robust_scaling: bool = field(name="robust_scaling", default=False)
    """If false, columns are standardised by their mean and standard deviation."""
    parts: tuple[tuple[ScoreComponent, float], ...] = field(
        name="parts", default=(("critic", 1.0),)
    )
    """The components of the score, each with its weight."""

    latent: int = field(name="latent", default=128)
    """The dimension of the generator's input noise."""
    generator_width: int = field(name="generator_width", default=256)
    encoder_layers: int = field(name="encoder_layers", default=3)
    attribute_bias: bool = field(name="attribute_bias", default=True)  # Eq. 3
    attention: bool = field(name="attention", default=True)  # Eq. 5-7
    residual: bool = field(name="residual", default=True)
    generator_dropout: float = field(name="generator_dropout", default=0.1)

    critic_widths: tuple[int, int] = field(name="critic_widths", default=(256, 128))
    critic_dropout: float = field(name="critic_dropout", default=0.3)
    step_encoding: bool = field(name="step_encoding", default=True)  # Eq. 15-17

    diffusion: bool = field(name="diffusion", default=True)
    schedule: NoiseSchedule | None = field(name="schedule", default=None)
    """None selects "linear" below 20 coordinates, and "cosine" otherwise."""
    intensity: float = field(name="intensity", default=0.5)
    """The initial diffusion intensity, which stays constant unless `closed_loop` is true."""
    closed_loop: bool = field(name="closed_loop", default=True)  # Eq. 22-25

    critic_loss: Literal["wasserstein", "logistic"] = field(
        name="critic_loss", default="wasserstein"
    )
    gradient_penalty: float = field(name="gradient_penalty", default=10.0)
    generator_loss: bool = field(name="generator_loss", default=True)
    """If false, the generator is not trained."""

    batch: int = field(name="batch", default=64)
    """The batch size, in rows."""
    epochs: int = field(name="epochs", default=300)
    most_steps: int = field(name="most_steps", default=1000)
    """The maximum number of training steps."""
    learning_rate: float = field(name="learning_rate", default=1e-4)
    generator_pace: float = field(name="generator_pace", default=1.0)
    """Multiplies the generator's learning rate. Values below 1 stop it from oscillating."""
    betas: tuple[float, float] = field(name="betas", default=(0.5, 0.999))
    decay: bool = field(name="decay", default=False)
    """If true, the learning rate decays linearly to zero."""


VARIANTS = {
    "paper": Recipe(),
    "default": Recipe(
        robust_scaling=True,
        parts=(
            ("neighbours", 1.0),
            ("mahalanobis", 0.4),
            ("marginals", 0.45),
            ("denoiser", 0.15),
            ("critic", 0.05),
        ),
        latent=16,
        generator_width=32,
        generator_dropout=0.0,
        critic_widths=(48, 32),
        critic_dropout=0.0,
        critic_loss="logistic",
        gradient_penalty=0.0,
        batch=128,
        epochs=10,
        most_steps=120,
        learning_rate=1e-2,
        generator_pace=0.1,
        decay=True,
    ),
}
