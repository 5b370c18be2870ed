"""The compressors alone, against NumPy."""

import chex
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from sam_optax import compression
from sam_optax.compression import chain, prune, prune_n_m, quantize, straight_through
from tests import reference
from tests.problem import flat

KEY = jax.random.key(0)


def normal(*shape, seed=0):
    return np.random.default_rng(seed).normal(size=shape).astype(np.float32)


def zeros_in(tree):
    return np.mean(flat(tree) == 0)


@pytest.mark.parametrize("way", ["__call__", "in_training"])
@given(st.lists(st.integers(-3, 3), min_size=20, max_size=20), st.integers(0, 19))
def test_pruning_is_exact_with_ties_and_zeros(way, values, count):
    w = np.array(values, np.float32)
    params = [w[:8].reshape(2, 4), w[8:].reshape(2, 3, 2).astype(jnp.bfloat16)]
    result = getattr(prune(count / 20), way)(params, KEY)
    chex.assert_trees_all_equal_shapes_and_dtypes(result, params)
    np.testing.assert_array_equal(flat(result), reference.pruned(w, count / 20, slice(20))[0])


def test_pruning_tells_neighbouring_doubles_apart_and_keeps_a_nan(x64):
    w = np.array([[1 + 2e-16, 1.0, np.nan, 1e-300]])
    np.testing.assert_array_equal(prune(0.5)(w), [[w[0, 0], 0, np.nan, 0]])


@pytest.mark.parametrize("has_ties", [False, True])
def test_a_large_model_is_pruned_exactly_at_the_end_and_nearly_so_in_training(has_ties):
    # Columns of very different sizes, which a sample at a fixed stride would misjudge.
    params = [normal(256, 64) * np.arange(1, 65, dtype=np.float32), 9 * normal(100, 300, seed=1)]
    params = [np.round(w / 20) for w in params] if has_ties else params
    w = flat(params)
    for sparsity in (0.0, 0.5, 0.995):
        expected = reference.pruned(w, sparsity, slice(None))[0]
        np.testing.assert_array_equal(flat(prune(sparsity)(params)), expected)
        estimate = flat(jax.jit(prune(sparsity).in_training)(params, KEY))
        assert np.mean(estimate != expected) <= min(0.015, sparsity, 0.15 * (1 - sparsity))


def test_by_layer_every_leaf_loses_the_same_share():
    params = {"a": 100 * normal(4, 5), "b": normal(10, 2)}
    assert compression.sparsity(prune(0.5)(params)).by_leaf == {"a": 0.0, "b": 1.0}
    report = compression.sparsity(prune(0.5, by_layer=True)(params) | {"bias": np.ones(40)})
    assert (report.by_leaf, report.weights, report.model) == ({"a": 0.5, "b": 0.5}, 0.5, 0.25)


def test_levels_are_drawn_evenly_and_can_be_fixed():
    w, keys = normal(10, 10), jax.random.split(KEY, 300)

    def shares(compress):
        return np.mean(np.asarray(jax.vmap(compress.in_training, (None, 0))(w, keys)) == 0, (1, 2))

    values, counts = np.unique(shares(prune([0.2, 0.5, 0.9])), return_counts=True)
    assert values.tolist() == [0.2, 0.5, 0.9]
    assert counts.min() > 70
    quartiles = np.percentile(shares(prune(0.3, up_to=0.7)), [0, 25, 50, 75, 100])
    np.testing.assert_allclose(quartiles, [0.3, 0.4, 0.5, 0.6, 0.7], atol=0.03)
    both = chain(prune(0.3, up_to=0.7), quantize([2, 16], channel_axis=1))
    assert {len(np.unique(both(w[:, :1], key))) <= 3 for key in keys[:8]} == {False, True}
    expected = quantize(4, channel_axis=1)(prune(0.8)(w))
    np.testing.assert_array_equal(both.at(sparsity=0.8, bits=4)(w), expected)


# A leaf's name and shape, the axis of its inputs, and the axes that one output channel spans.
LAYOUTS = [
    ("dense/kernel", (8, 12), 0, (0,)),
    ("conv/kernel", (3, 3, 8, 4), 2, (0, 1, 2)),
    ("group_conv/kernel", (3, 4, 4), 1, (0, 1)),
    ("conv1d/kernel", (4, 8, 4), 1, (0, 1)),
    ("linear/w", (8, 12), 0, (0,)),
    ("layer.0.dense.weight", (8, 12), 1, (1,)),
    ("convs/0/kernel", (3, 8, 4), 1, (0, 1)),
    ("conv_lstm_cell/recurrent_kernel", (3, 4, 16), 1, (0, 1)),
    ("h.0.mlp.c_fc.weight", (8, 12), 0, (0,)),
    ("h/0/attn/c_attn/kernel", (12, 4), 1, (1,)),
    ("equinox/c_fc/weight", (12, 4), 1, (1,)),
    ("depthwise_conv2d/kernel", (3, 3, 4, 1), 2, (0, 1)),
    ("conv2d_transpose_1/kernel", (3, 3, 4, 8), 3, (0, 1, 3)),
    ("embed/embedding", (7, 8), 1, (1,)),
]


@pytest.mark.parametrize(("name", "shape", "inputs", "within"), LAYOUTS)
def test_each_layout_is_pruned_along_its_inputs_and_rounded_by_output(name, shape, inputs, within):
    w = normal(*shape)
    tied = np.round(w)
    groups = np.moveaxis(tied, inputs, -1).reshape(-1, 4)
    result = np.moveaxis(prune_n_m()({name: tied})[name], inputs, -1).reshape(-1, 4)
    np.testing.assert_array_equal(result, [reference.pruned(g, 0.5, slice(4))[0] for g in groups])
    np.testing.assert_allclose(quantize(3)({name: w})[name], reference.rounded(w, 3, within), 1e-6)


@pytest.mark.parametrize(
    ("name", "shape", "size"),
    [
        ("kernel", (10, 3), 4),
        ("kernel", (3, 5), 8),
        ("conv/kernel", (3, 3, 3, 2), 8),
        ("attn_vec_einsum/w", (3, 6, 2), 4),
        ("weight", (3, 10), 4),
    ],
)
def test_the_last_group_is_short_where_the_size_does_not_divide_the_inputs(name, shape, size):
    def by_output(w):
        return np.float64(w if name == "weight" else w.reshape(-1, shape[-1]).T)

    w, compress = normal(*shape), quantize(3, group_size=size)
    groups = np.split(by_output(w), range(size, by_output(w).shape[1], size), 1)
    expected = np.hstack([reference.rounded(group, 3, 1) for group in groups])
    np.testing.assert_allclose(by_output(compress({name: w})[name]), expected, atol=1e-6)
    assert (jax.grad(lambda w: compress({name: w})[name].sum())(w) == 1).all()


def test_axes_can_be_named():
    w = normal(8, 8)
    np.testing.assert_array_equal(prune_n_m(1, 8, axis=-1)(w), prune_n_m(1, 8, axis=0)(w.T).T)
    by_rows = quantize(4, channel_axis=lambda name, shape: 0)
    np.testing.assert_allclose(by_rows(w), reference.rounded(w, 4, 1), 1e-6)


@pytest.mark.parametrize("bits", [2, 4, 8])
def test_rounding_by_tensor_is_on_the_grid_and_stays_there(bits):
    w, compress = normal(30, 30), quantize(bits, by_channel=False)
    np.testing.assert_allclose(compress(w), reference.rounded(np.float64(w), bits), atol=1e-6)
    assert len(np.unique(jax.jit(compress)(w))) <= 2**bits - 1
    np.testing.assert_allclose(compress(compress(w)), compress(w), 1e-6)
    assert not compress(0 * w).any()


EVERY_KIND = {
    "prune": lambda **options: prune(0.5, **options),
    "by layer": lambda **options: prune(0.5, by_layer=True, **options),
    "2:4": prune_n_m,
    "by channel": lambda **options: quantize(3, **options),
    "by group": lambda **options: quantize(3, group_size=4, **options),
    "by tensor": lambda **options: quantize(3, by_channel=False, **options),
    "own": lambda **options: straight_through(lambda w: jnp.sign(w) * abs(w).mean(), **options),
}
every_kind = pytest.mark.parametrize("make", EVERY_KIND.values(), ids=EVERY_KIND)


@every_kind
def test_biases_norms_and_what_the_mask_leaves_out_stay(make):
    params = {
        "dense": {"kernel": normal(8, 4), "bias": normal(4)},
        "heads": {"kernel": normal(8, 4, 4), "bias": normal(4, 4)},
        "norm": {"scale": normal(4, 4)},
        "relative_position_bias_table": normal(4, 4),
        "table": np.ones((4, 4), np.int8),
    }

    def changed(compress):
        pairs = zip(*map(jax.tree.leaves, (params, compress(params))), strict=True)
        return [i for i, (old, new) in enumerate(pairs) if (old != new).any()]

    assert changed(make()) == [1, 3]
    assert changed(make(mask=lambda p: compression.weight_mask(p) | {"heads": False})) == [1]


@every_kind
def test_scanned_layers_are_compressed_as_if_kept_apart(make):
    class Layer(nn.Module):
        @nn.compact
        def __call__(self, x, _):
            return nn.LayerNorm()(nn.Dense(8)(x)), None

    scanned = nn.scan(Layer, variable_axes={"params": 0}, split_rngs={"params": True}, length=3)
    shapes = jax.eval_shape(scanned().init, KEY, jnp.ones(8), None)
    stack = jax.tree.map(lambda w: normal(*w.shape), shapes)
    apart = [jax.tree.map(lambda w, i=i: w[i], stack) for i in range(3)]
    expected = jax.tree.map(lambda *w: np.stack(w), *make()(apart))
    chex.assert_trees_all_close(make(stacked=True)(stack), expected, atol=1e-6)


# One layer of MaxText's, and one of plain matrices under the same names.
HEADS = {"query/kernel": (8, 2, 4), "out/kernel": (2, 4, 8)}
MATRICES = {"q_proj/kernel": (8, 8), "o_proj/kernel": (8, 8)}
REST = {"mlp/wi/kernel": (8, 12), "mlp/wo/kernel": (12, 8), "norm/scale": (8,)}


@every_kind
@pytest.mark.parametrize(("shapes", "axis"), [(HEADS, 1), (MATRICES, 0)], ids=["second", "first"])
def test_a_stack_on_either_axis_is_compressed_layer_by_layer_or_refused(make, shapes, axis):
    apart = [
        {name: 100**i * normal(*shape, seed=i) for name, shape in (shapes | REST).items()}
        for i in range(2)
    ]
    stack, expected = (
        jax.tree.map(lambda *w: np.stack(w, axis), *layers) for layers in (apart, make()(apart))
    )
    chex.assert_trees_all_close(make(stacked=axis)(stack), expected, rtol=1e-5)
    if make is EVERY_KIND["prune"]:  # It ranks all layers together anyway.
        chex.assert_trees_all_equal(make()(stack), expected)
    else:
        with pytest.raises(ValueError, match="pass `stacked=`"):
            make()(stack)
    if axis:
        with pytest.raises(ValueError, match="1 for MaxText"):
            make(stacked=True)(stack)


def test_a_stack_of_vectors_is_not_pruned_or_counted_as_a_matrix():
    params = {"dense/kernel": normal(3, 4, 4), "input_layernorm/w": normal(3, 4)}
    for call in (prune(0.5), compression.sparsity):
        with pytest.raises(ValueError, match=r"input_layernorm/w.*`stacked=False`"):
            call(params)
    assert prune(0.5, stacked=True)(params)["input_layernorm/w"].all()
    assert not prune(0.5, stacked=False)(params)["input_layernorm/w"].all()


def test_a_mask_sees_an_nnx_state_as_it_saw_the_parameters_in_training():
    nnx = pytest.importorskip("flax.nnx", exc_type=ImportError)
    state = nnx.state(nnx.Linear(4, 4, rngs=nnx.Rngs(0)))

    def kernel(params):
        return jax.tree.map_with_path(lambda path, w: path[-1].key == "kernel", params)

    assert zeros_in(prune(0.5, mask=kernel)(state)["kernel"]) == 0.5


def test_a_variable_of_several_arrays_shifts_no_other_leaf():
    nnx = pytest.importorskip("flax.nnx", exc_type=ImportError)
    pair, kernel = (normal(4), normal(4, seed=1)), normal(4, 4)
    result = prune(0.5)({"a": nnx.Param(pair), "kernel": nnx.Param(kernel)})
    np.testing.assert_array_equal(flat(result), flat([pair, prune(0.5)(kernel)]))


def test_a_mask_masks_the_gradient_and_rounding_passes_it():
    w, weights = normal(8, 4), normal(8, 4, seed=1)
    rounder = quantize(2, channel_axis=1, group_size=4)
    for pruner in (prune(0.5), prune_n_m(axis=0)):
        gradient = jax.grad(lambda w, p=pruner: (chain(p, rounder)(w) * weights).sum())(w)
        np.testing.assert_array_equal(gradient, np.where(pruner(w) == 0, 0, weights))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        *((lambda x=x: prune(x), "from 0 to less than 1") for x in (1, -0.1, 80, np.nan, [], "0")),
        (lambda: prune([0.5, 1.0]), "from 0 to less than 1"),
        (lambda: prune(0.9, up_to=0.5), "no larger"),
        (lambda: prune(0.5).at(sparsity=1), "from 0 to less than 1"),
        (lambda: prune(0.5).at(bits=4), "no level `bits`"),
        (lambda: prune([0.5, 0.9])(normal(4, 4)), r"compress.at\(sparsity=0.5\)"),
        (lambda: prune(0.5)(normal(4)), "nothing to compress"),
        (lambda: prune_n_m(4, 2), "0 < n ≤ m"),
        (lambda: prune_n_m()({"w": normal(6, 4)}), r"w has shape \(6, 4\).*`mask=`"),
        (lambda: prune_n_m(axis=2)(normal(4, 4)), "must be an axis"),
        *((lambda x=x: quantize(x), "from 2 to 16") for x in (1, 2.5, 32)),
        (lambda: quantize(4)({"w": 1j * normal(4, 4)}), "complex"),
        *((lambda x=x: quantize(4, group_size=x), "whole number ≥ 2") for x in (1, -1, 2.5, True)),
        (lambda: prune(0.5, stacked=2)(normal(4, 4)), "no such axis"),
        (lambda: quantize(4, by_channel=False, group_size=4), "`group_size` has no use"),
        (lambda: quantize(4, channel_axis=(0, 2))(normal(4, 4)), "must be an axis"),
        (lambda: quantize(4, by_channel=False, channel_axis=0), "no use"),
        (lambda: straight_through(jnp.max)(normal(4, 4)), "argument's shape"),
        (lambda: chain(prune(0.5), 0.5), "must be a function"),
        (lambda: jax.eval_shape(prune(0.5), jax.ShapeDtypeStruct((2**16,) * 2, "f")), "by_layer"),
    ],
)
def test_bad_input_is_named(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()
