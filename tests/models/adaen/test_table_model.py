"""The keys of ADAEN's model files. Changing a literal here requires a new format version."""

import numpy as np
import pytest
import torch

from egowatch import ADAEN, EgowatchError
from egowatch.models.adaen.recipe import VARIANTS, Recipe
from egowatch.models.adaen.score_model import ScoreModel
from egowatch.models.serialisation import deserialise_model, serialise_model


@pytest.fixture(scope="module")
def small_model():
    """Has 4 columns and 6 coordinates: 3 numbers, a missing-value flag and 2 for the category."""
    table = {
        "amount": [1.0, 2.0, 3.0, 4.0, 5.0, 6.0],
        "hour": [9.0, None, 11.0, 12.0, 13.0, 14.0],
        "fee": [0.5] * 6,
        "channel": ["card"] * 4 + ["web"] * 2,
    }
    recipe = Recipe(
        latent=3, generator_width=4, encoder_layers=1, critic_widths=(7, 5), most_steps=2
    )
    return ADAEN(recipe, contamination=0.2, seed=7, device="cpu").fit(table)


def test_stored_tensor_keys_and_shapes_are_stable(small_model):
    arrays, _ = deserialise_model(small_model.to_bytes())
    assert {key: array.shape for key, array in arrays.items()} == {
        "0/scaler.usual": (4,),
        "0/scaler.numeric": (3,),
        "0/scaler.centre": (3,),
        "0/scaler.spread": (3,),
        "0/scaler.constant": (1,),
        "0/scaler.surprise": (1,),
        "0/scaler.gappy": (1,),
        "0/scaler.gap_size": (2, 1),
        "0/scaler.categorical": (1,),
        "0/scaler.embedding": (1, 3, 9),
        "0/scaler.used": (2,),
        "0/intensity": (),
        "0/weights": (1,),
        "0/offset": (),
        "0/generator.attributes": (4,),
        "0/generator.lift.weight": (4, 3),
        "0/generator.lift.bias": (4,),
        "0/generator.represent.weight": (4, 4),
        "0/generator.represent.bias": (4,),
        "0/generator.layers.0.values.weight": (4, 4),
        "0/generator.layers.0.values.bias": (4,),
        "0/generator.layers.0.mix.weight": (4, 4),
        "0/generator.layers.0.mix.bias": (4,),
        "0/generator.layers.0.expand.weight": (8, 4),
        "0/generator.layers.0.expand.bias": (8,),
        "0/generator.layers.0.contract.weight": (4, 8),
        "0/generator.layers.0.contract.bias": (4,),
        "0/generator.emit.weight": (6, 4),
        "0/generator.emit.bias": (6,),
        "0/discriminator.step_embedding": (101, 6),
        "0/discriminator.first.weight": (7, 6),
        "0/discriminator.first.bias": (7,),
        "0/discriminator.second.weight": (5, 7),
        "0/discriminator.second.bias": (5,),
        "0/discriminator.critic.weight": (1, 5),
        "0/discriminator.critic.bias": (1,),
        "0/discriminator.denoiser.weight": (6, 5),
        "0/discriminator.denoiser.bias": (6,),
        "0/distances.centre": (6,),
        "0/distances.axes": (6, 6),
        "0/distances.precisions": (7,),
        "0/distances.prototypes": (384, 7),
        "0/marginals.surprise": (6, 193),
    }


def test_stored_metadata_keys_are_stable(small_model):
    _, metadata = deserialise_model(small_model.to_bytes())
    expected_entry = {
        "arguments": {"contamination": 0.2, "seed": 7},
        "threshold": small_model.threshold_,
        "columns": {
            "names": ["amount", "hour", "fee", "channel"],
            "named": True,
            "vocabularies": {"3": ["card", "web"]},
        },
        "recipe": {
            "robust_scaling": False,
            "parts": [["critic", 1.0]],
            "latent": 3,
            "generator_width": 4,
            "encoder_layers": 1,
            "attribute_bias": True,
            "attention": True,
            "residual": True,
            "generator_dropout": 0.1,
            "critic_widths": [7, 5],
            "critic_dropout": 0.3,
            "step_encoding": True,
            "diffusion": True,
            "schedule": None,
            "intensity": 0.5,
            "closed_loop": True,
            "critic_loss": "wasserstein",
            "gradient_penalty": 10.0,
            "generator_loss": True,
            "batch": 64,
            "epochs": 300,
            "most_steps": 2,
            "learning_rate": 1e-4,
            "generator_pace": 1.0,
            "betas": [0.5, 0.999],
            "decay": False,
        },
    }
    assert metadata == {"adaen": [expected_entry], "note": None}


@pytest.mark.parametrize("variant", VARIANTS)
def test_every_parameter_and_buffer_has_one_stored_key(variant):
    model = ScoreModel(3, VARIANTS[variant], torch.Generator())
    stored_ids = sorted(map(id, model.get_stored_tensors().values()))
    assert stored_ids == sorted(map(id, [*model.parameters(), *model.buffers()]))


def test_loaded_model_serialises_to_identical_bytes(small_model):
    data = small_model.to_bytes()
    assert ADAEN.from_bytes(data).to_bytes() == data


def test_missing_tensor_or_wrong_shape_is_rejected(small_model):
    arrays, metadata = deserialise_model(small_model.to_bytes())
    del arrays["0/distances.centre"]
    with pytest.raises(EgowatchError, match=r"missing.*distances\.centre"):
        ADAEN.from_bytes(serialise_model(arrays, metadata))
    arrays["0/distances.centre"] = np.zeros(1, np.float32)
    with pytest.raises(EgowatchError, match=r"distances\.centre.*shape \(6,\); got \(1,\)"):
        ADAEN.from_bytes(serialise_model(arrays, metadata))
