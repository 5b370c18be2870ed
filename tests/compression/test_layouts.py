"""The table of kernels' axes, against what real layers do with their kernels."""

import re

import equinox as eqx
import flax.linen as nn
import haiku as hk
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

from sam_optax import analysis, normalization_mask
from sam_optax.compression import prune_n_m, quantize, weight_mask
from tests import reference
from tests.compression.axes import check_compressors, summed_axes

KEY, TEXT, IMAGE = jax.random.key(0), jnp.ones((1, 3, 16)), jnp.ones((1, 4, 4, 8))


def normal(*shape):
    return np.random.default_rng(0).normal(size=shape).astype(np.float32)


def in_flax(make, x, name=None):
    class Model(nn.Module):
        @nn.compact
        def __call__(self, x):
            return make(name=name)(x)

    return lambda: (lambda p: Model().apply(p, x), jax.eval_shape(Model().init, KEY, x))


def in_haiku(make, x):
    model = hk.transform(lambda x: make()(x))
    return lambda: (lambda p: model.apply(p, None, x), jax.eval_shape(model.init, KEY, x))


def in_equinox(make, x):
    return lambda: (lambda model: model(x), jax.eval_shape(make))


def in_nnx(make, x):
    def built():
        graph, state = nnx.split(nnx.eval_shape(lambda: make(nnx.Rngs(0))))
        return lambda state: nnx.merge(graph, state)(x), state

    return built


def before_a_norm(rngs):
    convolution = nnx.Conv(8, 16, (3, 3), use_bias=False, rngs=rngs)
    return nnx.Sequential(convolution, nnx.LayerNorm(16, rngs=rngs))


def flax(layer, *args, x=TEXT, name=None, **options):
    return in_flax(lambda name: layer(*args, name=name, **options), x, name)


def filled(make):
    forward, shapes = make()
    return forward, jax.tree.map(lambda w: normal(*w.shape), shapes)


KNOWN = {
    "dense": flax(nn.Dense, 8, use_bias=False),
    "to heads": flax(nn.DenseGeneral, (2, 8), name="mine"),
    "from heads": flax(nn.DenseGeneral, 8, (-2, -1), x=jnp.ones((1, 2, 8)), name="mine"),
    "attention": flax(nn.MultiHeadAttention, 2),
    "groups across heads": flax(nn.MultiHeadAttention, 4, use_bias=False),
    "convolution": flax(nn.Conv, 8, (3, 3), x=IMAGE, use_bias=False),
    "named convolution": flax(nn.Conv, 8, (3,), name="out"),
    "transposed": flax(nn.ConvTranspose, 4, (3, 3), x=IMAGE),
    "swapped": flax(nn.ConvTranspose, 4, (3, 3), x=IMAGE, transpose_kernel=True, name="mine"),
    "Haiku dense": in_haiku(lambda: hk.Linear(16), TEXT),
    "Haiku convolution": in_haiku(lambda: hk.Conv2D(8, 3, with_bias=False), IMAGE),
    "Haiku transposed": in_haiku(lambda: hk.Conv2DTranspose(8, 3), IMAGE),
    "Haiku named": in_haiku(lambda: hk.Conv2DTranspose(4, 3, name="mine"), IMAGE),
    "Equinox dense": in_equinox(lambda: eqx.nn.Linear(16, 16, key=KEY), jnp.ones(16)),
    "Equinox transposed": in_equinox(
        lambda: eqx.nn.ConvTranspose2d(8, 4, 3, key=KEY), jnp.ones((8, 4, 4))
    ),
    "Equinox, no bias": in_equinox(
        lambda: eqx.nn.ConvTranspose1d(8, 8, 3, use_bias=False, key=KEY), jnp.ones((8, 4))
    ),
    "NNX, before a norm": in_nnx(before_a_norm, IMAGE),
    "as many heads as inputs": flax(nn.MultiHeadAttention, 8, x=IMAGE[0], qkv_features=32),
    "einsum": flax(nn.Einsum, (8, 16), "btd,ed->bte"),
    "einsum to heads": flax(nn.Einsum, (2, 16, 8), "btd,ndh->btnh"),
}
UNKNOWN = {
    "einsum": flax(nn.Einsum, (8, 16), "btd,ed->bte", use_bias=False),
    "square einsum": flax(nn.Einsum, (16, 16), "btd,ed->bte"),
    "einsum to heads": flax(nn.Einsum, (2, 16, 8), "btd,ndh->btnh", use_bias=False, name="mine"),
    **{
        name: flax(nn.ConvTranspose, 8, (3, 3), x=IMAGE, transpose_kernel=True, name=name)
        for name in ("up1", "convT", "tconv_2", "upsample", "conv2d_transpose")
    },
    "swapped, no bias": flax(
        nn.ConvTranspose, 4, (3, 3), x=IMAGE, transpose_kernel=True, use_bias=False, name="mine"
    ),
    "no bias": flax(nn.DenseGeneral, (2, 8), use_bias=False),
    "square": flax(nn.ConvTranspose, 8, (3, 3), x=IMAGE, transpose_kernel=True),
    "Haiku square": in_haiku(lambda: hk.Conv2DTranspose(8, 3, name="conv"), IMAGE),
    "a bare matrix": lambda: (lambda p: p[0] @ jnp.ones(16), [normal(16, 16)]),
}


@pytest.mark.parametrize("make", KNOWN.values(), ids=KNOWN)
def test_a_known_layer_is_compressed_along_the_axes_that_it_sums_over(make):
    forward, params = filled(make)
    check_compressors(lambda compress: compress(params), params, summed_axes(forward, params))


@pytest.mark.parametrize("make", UNKNOWN.values(), ids=UNKNOWN)
def test_the_axes_of_another_are_asked_for_and_can_be_given(make):
    forward, params = filled(make)
    for compress in (prune_n_m(1, 2), quantize(4), quantize(4, group_size=8)):
        with pytest.raises(ValueError, match=r"not known.*axis=lambda"):
            compress(params)
    ((i, summed),) = summed_axes(forward, params).items()
    w = jax.tree.leaves(params)[i]
    outputs = tuple(set(range(w.ndim)) - set(summed))
    found = jax.tree.leaves(quantize(4, channel_axis=outputs)(params))[i]
    np.testing.assert_allclose(found, reference.rounded(w, 4, summed), atol=1e-6)


@pytest.mark.parametrize(
    "shapes",
    [
        {"query/kernel": (2, 8, 4)},
        {"query/kernel": (4, 4, 4), "attention_output/kernel": (4, 4, 4)},
        {"scanned/up_proj/kernel": (2, 8, 4)},
        {"c_proj/kernel": (4, 4)},
        {"o_proj/kernel": (2, 8, 4), "q_proj/kernel": (2, 4, 8)},
        {"out/kernel": (8, 2, 8), "query/kernel": (8, 2, 8)},
        {"out/kernel": (2, 4, 2, 8), "out/bias": (2, 8)},
        {"wi/kernel": (8, 2, 4), "wi/bias": (4, 2)},
        {"embedding": (2, 8, 4)},
        {"conv1.weight": (4, 8, 2, 2)},
        {"conv1.weight": (4, 4, 2, 2), "conv1.bias": (4,)},
        {"ScanBlock_0/Conv_0/kernel": (2, 3, 4, 4)},
        {"block/conv/kernel": (3, 3, 4, 4), "block/bn/scale": (3, 4)},
    ],
    ids=str,
)
def test_shapes_that_can_be_read_in_two_ways_are_refused(shapes):
    params = {name: normal(*shape) for name, shape in shapes.items()}
    for compress in (quantize(4), prune_n_m(1, 2)):
        with pytest.raises(ValueError, match=f"{next(iter(shapes))}.*not known"):
            compress(params)


@pytest.mark.parametrize("key_heads", [1, 2, 4])
@pytest.mark.parametrize(
    ("query", "key", "out", "heads_first"),
    [
        ("query/kernel", "key/kernel", "attention_output/kernel", True),
        ("query/kernel", "key/kernel", "attention_output/kernel", False),
        ("q_proj/w", "k_proj/w", "o_proj/w", False),
    ],
    ids=["KerasHub's Gemma", "KerasHub's Llama", "Tunix's Llama"],
)
def test_a_language_model_s_attention_needs_no_bias(query, key, out, heads_first, key_heads):
    params = {query: normal(16, 4, 4), key: normal(16, key_heads, 4)}
    params = {name: w.swapaxes(0, int(heads_first)) for name, w in params.items()}
    params |= {out: normal(4, 4, 16), "norm/scale": normal(16)}
    inputs = {query: (int(heads_first),), key: (int(heads_first),), out: (0, 1)}
    summed = {sorted(params).index(name): axes for name, axes in inputs.items()}
    check_compressors(lambda compress: compress(params), params, summed)


@pytest.mark.parametrize("within", [(1, 2, 3), (0, 2, 3)], ids=["plain", "transposed"])
def test_a_bias_tells_which_convolution_of_pytorch_s_it_is(within):
    w = normal(4, 8, 2, 2)
    params = {"conv.weight": w, "conv.bias": normal(w.shape[1 - within[0]])}
    found = quantize(4)(params)["conv.weight"]
    np.testing.assert_allclose(found, reference.rounded(w, 4, within), atol=1e-6)


@jax.tree_util.register_pytree_node_class
class Named:
    """An array in a wrapper with no keys, as Levanter keeps it."""

    def __init__(self, array):
        self.array = array

    def tree_flatten(self):
        return (self.array,), None

    @classmethod
    def tree_unflatten(cls, _, children):
        return cls(*children)


def test_levanter_s_axes_are_asked_for_and_its_biases_and_norms_are_left_alone():
    params = {
        "norm": {"weight": Named(normal(3, 8))},
        "q_proj": {"bias": Named(normal(3, 2, 4)), "weight": Named(w := normal(3, 2, 4, 8))},
    }
    assert jax.tree.leaves(weight_mask(params)) == [False, False, True]
    assert jax.tree.leaves(normalization_mask(params)) == [True, False, False]
    with pytest.raises(ValueError, match=r"q_proj/weight/0.*not known"):
        quantize(4, stacked=True)(params)
    found = quantize(4, stacked=True, channel_axis=(0, 1))(params)["q_proj"]["weight"].array
    np.testing.assert_allclose(found, reference.rounded(w, 4, 3), atol=1e-6)


@pytest.mark.parametrize(
    ("name", "shape", "options", "one_filter"),
    [
        ("weight", (3, 4), {}, np.s_[2]),
        ("kernel", (3, 2, 4), {"stacked": 1}, np.s_[:, 1, 2]),
        ("kernel", (3, 2, 4), {"filter_axis": lambda name, shape: (1, 2)}, np.s_[:, 1, 2]),
    ],
)
def test_a_random_surface_has_the_same_channels_for_filters(name, shape, options, one_filter):
    params = {name: (w := normal(*shape))}

    def moved(params):
        return jnp.sum((params[name] - w)[one_filter] ** 2)

    loss = analysis.loss_surface(moved, params, KEY, points=3, **options).loss
    assert loss[1, 2] == pytest.approx(np.sum(w[one_filter] ** 2), rel=1e-5)
    if options:
        with pytest.raises(ValueError, match=r"not known.*`filter_axis="):
            analysis.loss_surface(moved, params, KEY)


@pytest.mark.parametrize("use_bias", [False, True])
def test_a_stack_of_equinox_layers_is_not_taken_for_a_convolution(use_bias):
    stack = eqx.filter_vmap(lambda key: eqx.nn.Linear(8, 8, use_bias, key=key))
    params = stack(jax.random.split(KEY, 3))
    with pytest.raises(ValueError, match=r"not known.*`stacked=`"):
        quantize(4, group_size=4)(params)
    found = quantize(4, group_size=4, stacked=True)(params).weight.reshape(-1, 4)
    expected = reference.rounded(params.weight.reshape(-1, 4), 4, 1)
    np.testing.assert_allclose(found, expected, atol=1e-6)


def test_the_message_s_advice_leaves_the_known_leaves_to_the_table():
    params = {"embedding": normal(4, 8), "mine": normal(4, 8)}
    with pytest.raises(ValueError, match="not known") as told:
        quantize(4)(params)
    advice = re.search("`channel_axis=(.*?)`", str(told.value))[1]
    found = quantize(4, channel_axis=eval(advice))(params)
    for name, summed in {"embedding": 1, "mine": 0}.items():
        expected = reference.rounded(params[name], 4, summed)
        np.testing.assert_allclose(found[name], expected, atol=1e-6)


def test_the_message_s_advice_suits_all_of_a_resnet_from_pytorch():
    shapes = {"conv1.weight": (8, 4, 3, 3), "down.0.weight": (4, 8, 1, 1), "fc.weight": (4, 8)}
    params = {name: normal(*shape) for name, shape in shapes.items()}
    with pytest.raises(ValueError, match="not known") as told:
        quantize(4)(params)
    advice = re.search("`channel_axis=(.*?)`", str(told.value))[1]
    for name, found in quantize(4, channel_axis=eval(advice))(params).items():
        expected = reference.rounded(params[name], 4, tuple(range(1, found.ndim)))
        np.testing.assert_allclose(found, expected, atol=1e-6)


def test_the_name_of_a_block_does_not_make_its_layers_depthwise():
    params = {"depthwise_block": {"conv": {"kernel": (w := normal(1, 1, 8, 4))}}}
    (found,) = jax.tree.leaves(quantize(2)(params))
    np.testing.assert_allclose(found, reference.rounded(w, 2, (0, 1, 2)), atol=1e-6)
