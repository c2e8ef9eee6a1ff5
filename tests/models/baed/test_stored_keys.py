"""The keys in these tests are the model file format. Changing one makes saved models unreadable."""

from typing import ClassVar

import numpy as np
import pytest
import torch
from torch import nn

from egowatch.models.backbones import Backbone
from egowatch.models.baed.generator import EgoGraphGenerator
from egowatch.models.baed.layers import Linear
from egowatch.models.baed.model import BaedModel
from egowatch.models.baed.network import EgoGraphNetwork
from egowatch.models.baed.scaling import FeatureScaler
from egowatch.models.baed.stored_keys import export_tensors, load_tensors

COMMON_NETWORK_SHAPES = {
    "network.scaler.columns": (4, 3),
    "network.scaler.gappy": (1,),
    "network.project.weight": (4, 32),
    "network.project.bias": (32,),
    "network.body.role": (4, 32),
    "network.body.hidden.weight": (192, 64),
    "network.body.hidden.bias": (64,),
    "network.body.out.weight": (64, 1),
    "network.body.out.bias": (1,),
}
BACKBONE_SHAPES = {
    "sage": {
        "network.body.layers.0.own.weight": (32, 32),
        "network.body.layers.0.own.bias": (32,),
        "network.body.layers.0.neighbours": (64, 32),
        "network.body.layers.1.own.weight": (32, 32),
        "network.body.layers.1.own.bias": (32,),
        "network.body.layers.1.neighbours": (64, 32),
    },
    "gcn": {
        "network.body.layers.0.mix.weight": (64, 32),
        "network.body.layers.0.mix.bias": (32,),
        "network.body.layers.1.mix.weight": (64, 32),
        "network.body.layers.1.mix.bias": (32,),
    },
    "bwgnn": {
        "network.body.layers.0.mix.weight": (128, 32),
        "network.body.layers.0.mix.bias": (32,),
        "network.body.layers.1.mix.weight": (128, 32),
        "network.body.layers.1.mix.bias": (32,),
    },
    "bernnet": {
        "network.body.layers.0.theta": (3, 32),
        "network.body.layers.0.mix.weight": (64, 32),
        "network.body.layers.0.mix.bias": (32,),
        "network.body.layers.1.theta": (3, 32),
        "network.body.layers.1.mix.weight": (64, 32),
        "network.body.layers.1.mix.bias": (32,),
    },
}
GENERATOR_SHAPES = {
    "generator.encoder.first.weight": (7, 32),
    "generator.encoder.first.bias": (32,),
    "generator.encoder.layers.0.0.weight": (96, 32),
    "generator.encoder.layers.0.0.bias": (32,),
    "generator.encoder.layers.0.2.weight": (32, 32),
    "generator.encoder.layers.0.2.bias": (32,),
    "generator.encoder.layers.1.0.weight": (96, 32),
    "generator.encoder.layers.1.0.bias": (32,),
    "generator.encoder.layers.1.2.weight": (32, 32),
    "generator.encoder.layers.1.2.bias": (32,),
    "generator.encoder.out.weight": (64, 16),
    "generator.encoder.out.bias": (16,),
    "generator.denoiser.first.weight": (9, 32),
    "generator.denoiser.first.bias": (32,),
    "generator.denoiser.context.weight": (17, 32),
    "generator.denoiser.context.bias": (32,),
    "generator.denoiser.mix.weight": (96, 32),
    "generator.denoiser.mix.bias": (32,),
    "generator.denoiser.whole.weight": (32, 32),
    "generator.denoiser.whole.bias": (32,),
    "generator.denoiser.out.weight": (32, 19),
    "generator.denoiser.out.bias": (19,),
}


def build_module(stored_keys, attributes, seed=0):
    """Build a module with the table `stored_keys` and one `Linear` in each of `attributes`."""

    class Module(nn.Module):
        STORED_KEYS: ClassVar = stored_keys

    module, rng = Module(), np.random.default_rng(seed)
    for attribute in attributes:
        module.add_module(attribute, Linear(2, 2, rng))
    return module


@pytest.mark.parametrize("backbone", BACKBONE_SHAPES)
def test_stored_keys_and_shapes_match_file_format(backbone):
    rng = np.random.default_rng(0)
    scaler = FeatureScaler.fit(np.float32([[0, 1, np.nan], [1, 2, 3]]))
    network = EgoGraphNetwork(("a", "b", "c"), scaler, backbone, rng)
    tensors = BaedModel(network, EgoGraphGenerator(rng)).to_tensors()
    expected = COMMON_NETWORK_SHAPES | BACKBONE_SHAPES[backbone] | GENERATOR_SHAPES
    assert {key: tuple(tensor.shape) for key, tensor in tensors.items()} == expected


def test_tensors_load_after_attributes_are_renamed_and_reordered():
    saved = build_module({"first": "a", "second": "b"}, ["first", "second"])
    loaded = build_module({"right": "b", "left": "a"}, ["right", "left"], seed=1)
    arrays = {key: tensor.numpy() for key, tensor in export_tensors(saved, "model.").items()}
    load_tensors(loaded, arrays, "model.")
    assert loaded.left.weight.equal(saved.first.weight)
    assert loaded.right.weight.equal(saved.second.weight)
    torch.testing.assert_close(export_tensors(loaded, ""), export_tensors(saved, ""))


@pytest.mark.parametrize(
    ("stored_keys", "attributes"),
    [
        pytest.param({"first": "a"}, ["renamed"], id="renamed attribute"),
        pytest.param({"first": "a"}, ["first", "second"], id="undeclared attribute"),
        pytest.param({"first": "a", "second": "b"}, ["first"], id="removed attribute"),
        pytest.param({"first": "a", "second": "a"}, ["first", "second"], id="duplicate key"),
    ],
)
def test_mismatched_key_table_fails_on_export_and_load(stored_keys, attributes):
    module = nn.ModuleList([build_module(stored_keys, attributes)])
    with pytest.raises(TypeError, match=r"Module\.STORED_KEYS must map exactly"):
        export_tensors(module, "")
    with pytest.raises(TypeError, match=r"Module\.STORED_KEYS must map exactly"):
        load_tensors(module, {}, "")


def test_backbone_without_key_table_is_stored_under_attribute_names():
    class Layer(Backbone):
        def __init__(self, width, rng):
            super().__init__(width, rng)
            self.mix = Linear(3 * width, width, rng)
            self.gate = Linear(width, width, rng)
            self.activation = nn.ReLU()

    tensors = export_tensors(Layer(2, np.random.default_rng(0)), "")
    assert tensors.keys() == {"mix.weight", "mix.bias", "gate.weight", "gate.bias"}
