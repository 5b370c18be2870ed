"""Keras's layers are compressed along the axes that they sum over, and LoRA is merged first."""

import keras
import numpy as np
import pytest
from keras import layers

import sam_optax
from sam_optax import compression
from sam_optax.keras import SharpnessAware
from tests import reference
from tests.compression.axes import check_compressors, summed_axes

pytestmark = pytest.mark.slow


class Nested(keras.Layer):
    def __init__(self, layer):
        super().__init__()
        self.parts = {"all": [layer]}

    def build(self, shape):
        self.parts["all"][0].build(shape)

    def call(self, x):
        return self.parts["all"][0](x)


def randomised(model):
    rng = np.random.default_rng(0)
    model.set_weights([rng.normal(size=w.shape) / 4 for w in model.weights])
    return model


def around(layer, shape=(4, 4, 8)):
    return randomised(keras.Sequential([keras.Input(shape), Nested(layer)]))


def compress(model, compressor):
    SharpnessAware(model, sam_optax.sam()).compress(compressor)


OWN = {"name": "mine", "use_bias": False}
LAYERS = {
    "convolution": lambda: layers.Conv2D(8, 3, **OWN),
    "transposed": lambda: layers.Conv2DTranspose(8, 3, **OWN),
    "heads first": lambda: layers.EinsumDense("abcd,ndh->abcnh", (4, 4, 8, 8), name="query"),
    "outputs first": lambda: layers.EinsumDense("...cd,ecd->...e", (8,), name="mine"),
}


@pytest.mark.parametrize("make", LAYERS.values(), ids=LAYERS)
def test_a_layer_of_any_name_gives_its_own_axes(make):
    model = around(make())
    params = model.get_weights()

    def compressed(compressor):
        model.set_weights(params)
        compress(model, compressor)
        return model.get_weights()

    summed = summed_axes(lambda p: model.stateless_call(p, [], np.ones((1, 4, 4, 8)))[0], params)
    check_compressors(compressed, params, summed)


def test_each_filter_of_a_depthwise_layer_has_a_scale():
    model = around(layers.DepthwiseConv2D(3, depth_multiplier=2, name="mine"))
    expected = reference.rounded(model.get_weights()[0], 2, (0, 1))
    compress(model, compression.quantize(2))
    np.testing.assert_allclose(model.get_weights()[0], expected, atol=1e-6)


def test_cram_trains_on_the_same_axes():
    model, x = around(LAYERS["transposed"]()), np.random.default_rng(1).normal(size=(2, 4, 4, 8))
    (w,), y = model.get_weights(), np.zeros((2, 6, 6, 8))

    def after_a_step(start, method=None):
        model.set_weights([start])
        trainer = SharpnessAware(model, method) if method else model
        trainer.compile(keras.optimizers.SGD(1.0), "mse")
        trainer.train_on_batch(x, y)
        return model.get_weights()[0] - start

    expected = (after_a_step(w) + after_a_step(reference.rounded(w, 2, (0, 1, 3)))) / 2
    found = after_a_step(w, sam_optax.cram(compression.quantize(2), 0.0))
    np.testing.assert_allclose(found, expected, atol=1e-5)


@pytest.mark.parametrize(
    "make",
    [
        lambda: layers.Dense(8),
        lambda: layers.Dense(8, dtype="mixed_bfloat16"),
        lambda: layers.Embedding(6, 8),
        LAYERS["convolution"],
        LAYERS["heads first"],
    ],
)
def test_lora_is_merged_and_the_merged_kernel_is_sparse(make):
    model = around(layer := make())
    layer.enable_lora(2, lora_alpha=3)
    base, *_, a, b = (np.float64(w.value) for w in randomised(layer).variables)
    merged = base + 1.5 * a @ b
    compress(model, compression.prune(0.5))
    found = np.float32(layer.embeddings if isinstance(layer, layers.Embedding) else layer.kernel)
    expected = reference.pruned(merged.ravel(), 0.5, slice(None))[0].reshape(base.shape)
    np.testing.assert_array_equal(found == 0, expected == 0)
    np.testing.assert_allclose(layer.variables[0].value, expected, atol=1e-6)


def test_what_lora_rules_out_is_refused():
    model = keras.Sequential([keras.Input((8,)), layer := layers.Dense(8)])
    layer.quantize("int8")
    layer.enable_lora(2)
    with pytest.raises(ValueError, match="is quantised"):
        compress(model, compression.prune(0.5))
    model = around(layer := layers.Dense(8), (8,))
    layer.enable_lora(2)
    trainer = SharpnessAware(model, sam_optax.cram(compression.prune(0.5)))
    trainer.compile("sgd", "mse")
    with pytest.raises(ValueError, match="LoRA's factors"):
        trainer.train_on_batch(np.ones((2, 8)), np.ones((2, 8)))
