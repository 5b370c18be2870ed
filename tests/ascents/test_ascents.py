"""The ascents and the perturbation, used alone."""

import math

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

import sam_optax
from tests import problem, reference
from tests.problem import KERNEL, LAYERS, NORM_SCALE, flat, indicator, nested

G0 = problem.numpy_grad_fns()[0][0](problem.W0)
POWERS = [1, 1.01, 1.5, 2, 3, 100, math.inf]


def apply(tx, grads, params=None, **extra_args):
    return tx.update(grads, tx.init(grads if params is None else params), params, **extra_args)[0]


def p_norm(x, p):
    peak = abs(x).max()
    return peak * np.linalg.norm(x / peak, p)


def conjugate_power(p):
    return math.inf if p == 1 else 1 / (1 - 1 / p)


@jax.jit
def epsilon_for_any_p(g, rho, p):
    return apply(sam_optax.perturbation(rho, ascent=sam_optax.dual_norm_ascent(p)), g)


@given(
    g=arrays(np.float32, 44, elements=st.integers(-1000, 1000)).filter(np.any),
    exponent=st.integers(-30, 25),
    rho=st.floats(1e-3, 10),
    p=st.sampled_from(POWERS) | st.floats(1, 50),
)
def test_epsilon_is_on_the_ball_and_maximises_the_inner_product(g, exponent, rho, p):
    tree = nested(g.astype(float) * 10.0**exponent)
    g, epsilon = flat(tree), flat(epsilon_for_any_p(tree, rho, float(p)))
    np.testing.assert_allclose(p_norm(epsilon, p), rho, rtol=2e-5)
    np.testing.assert_allclose(epsilon @ g, rho * p_norm(g, conjugate_power(p)), rtol=2e-5)


class TestVariants(chex.TestCase):
    @chex.all_variants(with_pmap=False)
    def test_perturbation(self):
        tx = sam_optax.perturbation(0.3, ascent=sam_optax.dual_norm_ascent(3))
        epsilon, state = self.variant(tx.update)(nested(G0), tx.init(problem.params()))
        np.testing.assert_allclose(flat(epsilon), 0.3 * reference.dual(G0, 3), atol=1e-6)
        assert (state.step, state.radius) == (1, np.float32(0.3))


@pytest.mark.parametrize("p", POWERS)
@pytest.mark.thorough
def test_dual_norm_ascent_at_every_size_and_precision(p):
    tx = sam_optax.perturbation(0.5, ascent=sam_optax.dual_norm_ascent(p))
    update = jax.jit(lambda g: apply(tx, g, jax.tree.map(jnp.zeros_like, g)))
    for dtype, sizes in [
        (jnp.float32, (1, 1e-30, 1e25, 1e-20, 1e19)),
        (jnp.bfloat16, (1e-30, 1e25)),
        (jnp.float16, (300, 1e-4)),
    ]:
        tolerance = max(2 * float(jnp.finfo(dtype).eps), 1e-5)
        for size in sizes:
            g = nested(G0 * size, dtype)
            epsilon = update(g)
            chex.assert_trees_all_equal_dtypes(epsilon, g)
            expected = 0.5 * reference.dual(flat(g) / abs(flat(g)).max(), p)
            np.testing.assert_allclose(flat(epsilon), expected, atol=tolerance / 2)
            np.testing.assert_allclose(p_norm(flat(epsilon), p), 0.5, rtol=tolerance)
        assert not flat(update(nested(0 * G0, dtype))).any()


@pytest.mark.parametrize("size", [1e-200, 1e200])
def test_float64_extremes(size, x64):
    direction = apply(sam_optax.dual_norm_ascent(), nested(G0 * size, jnp.float64))
    np.testing.assert_allclose(flat(direction), reference.dual(G0), rtol=1e-14)


def test_a_norm_beyond_the_range_is_not_a_silent_zero():
    direction = apply(sam_optax.dual_norm_ascent(), jnp.full(4, 1e38))
    assert not np.isfinite(direction).any()


def test_p_1_shares_among_ties_across_leaves():
    g = {"a": jnp.array([3.0, -1.0]), "b": jnp.array([-3.0, 0.0, 3.0])}
    direction = apply(sam_optax.dual_norm_ascent(1), g)
    np.testing.assert_allclose(flat(direction), np.array([1, 0, -1, 0, 1]) / 3, rtol=1e-6)


def test_large_p_keeps_entries_whose_ratio_underflows():
    g = np.array([1e25, -1e-30])
    direction = apply(sam_optax.dual_norm_ascent(100), jnp.asarray(g, jnp.float32))
    np.testing.assert_allclose(direction, reference.dual(g, 100), rtol=1e-5)


@pytest.mark.parametrize("max_ratio", [None, 2.0])
@pytest.mark.parametrize("size", [1, 1e-30, 1e25])
def test_layerwise_ascent(max_ratio, size):
    g = G0 * size * (1 - indicator(NORM_SCALE))
    direction = apply(sam_optax.layerwise_ascent(max_ratio), nested(g), problem.params())
    expected = reference.Layerwise(LAYERS, max_ratio or np.inf).direction(g, problem.W0, 1, None)
    np.testing.assert_allclose(flat(direction), expected, rtol=1e-5)


@pytest.mark.parametrize(
    ("adapt", "adapted"),
    [
        (None, indicator(KERNEL, NORM_SCALE)),
        (True, np.ones(44)),
        (lambda params: jax.tree.map(lambda w: w.ndim > 1, params), indicator(KERNEL)),
    ],
)
def test_adaptive_ascent_chooses_its_leaves(adapt, adapted):
    direction = apply(sam_optax.adaptive_ascent(adapt=adapt), nested(G0), problem.params())
    expected = reference.Adaptive(adapted).direction(G0, problem.W0, 1, None)
    np.testing.assert_allclose(flat(direction), expected, atol=1e-6)


def test_adaptive_ascent_leaves_the_two_dimensional_biases_of_attention_alone():
    params = {"query": {"bias": jnp.zeros((2, 2))}, "out": {"bias": jnp.zeros(5)}}
    direction = apply(sam_optax.adaptive_ascent(), optax.tree.ones_like(params), params)
    np.testing.assert_allclose(flat(direction), 1 / 3, rtol=1e-6)


@pytest.mark.parametrize("p", [2, math.inf])
def test_asam_is_invariant_to_rescaling_where_sam_is_not(p):
    rng = np.random.default_rng(0)
    x, params = rng.normal(size=(9, 3)), [rng.normal(size=s) for s in ((3, 4), (4,), (4, 2))]
    factors = [10.0, 10.0, 0.1]

    def loss(w):
        return jnp.mean((jax.nn.relu(x @ w[0] + w[1]) @ w[2] - 1) ** 2)

    def rise(ascent, w):
        epsilon = apply(sam_optax.perturbation(0.1, ascent=ascent), jax.grad(loss)(w), w)
        return loss(optax.apply_updates(w, epsilon)) - loss(w)

    rise = jax.jit(rise, static_argnums=0)
    rescaled = [f * w for f, w in zip(factors, params, strict=True)]
    adaptive, plain = sam_optax.adaptive_ascent(p, 0, adapt=True), sam_optax.dual_norm_ascent(p)
    np.testing.assert_allclose(rise(adaptive, rescaled), rise(adaptive, params), rtol=1e-4)
    assert rise(plain, rescaled) > 2 * rise(plain, params)


def test_more_ascent_steps_approach_the_true_maximum():
    curvature, w = jnp.array([10.0, 1.0]), jnp.array([0.01, 1.0])

    def loss(w):
        return 0.5 * jnp.sum(curvature * w**2, axis=-1)

    def top(steps):
        tx = sam_optax.perturbation(1.0, ascent=sam_optax.projected_ascent(steps))
        return loss(w + apply(tx, jax.grad(loss)(w), w, grad_fn=jax.grad(loss)))

    angles = np.linspace(0, 2 * np.pi, 10_000)
    best = loss(w + np.stack([np.cos(angles), np.sin(angles)], axis=1)).max()
    assert top(1) < top(2) < 0.8 * best
    np.testing.assert_allclose(top(12), best, rtol=1e-3)


def test_masked_leaves_get_zero_and_stay_out_of_the_norm():
    grads = nested(G0) | {"int": jnp.arange(2), "none": None, "empty": jnp.zeros(0)}
    mask = {"dense": True, "norm": False, "int": True, "none": None, "empty": True}
    epsilon = apply(sam_optax.perturbation(0.3, mask=mask), grads)
    chex.assert_trees_all_equal_structs(epsilon, grads)
    np.testing.assert_allclose(flat(epsilon["dense"]), 0.3 * reference.dual(G0[:36]), atol=1e-7)
    assert not flat(epsilon["norm"]).any()


def test_any_optax_chain_is_an_ascent():
    ascent = optax.chain(optax.clip(0.1), optax.add_noise(0.0, 0.0, key=0), optax.trace(0.5))
    tx = sam_optax.perturbation(2.0, ascent=ascent)
    _, state = tx.update(nested(G0), tx.init(problem.params()))
    epsilon, _ = tx.update(nested(G0), state)
    np.testing.assert_allclose(flat(epsilon), 2 * 1.5 * np.clip(G0, -0.1, 0.1), rtol=1e-6)


@pytest.mark.parametrize("ascent", [sam_optax.smoothed_ascent(), sam_optax.friendly_ascent()])
def test_a_running_mean_starts_at_the_first_finite_gradient(ascent):
    _, state = ascent.update(nested(G0 * np.nan), ascent.init(problem.params()))
    _, state = ascent.update(nested(G0), state)
    np.testing.assert_allclose(flat(optax.tree.get(state, "mean_grad")), G0, rtol=1e-6)


def test_normalization_mask_goes_by_structure():
    one = jnp.ones(2)
    params = {
        "ln": {"scale": one, "bias": one},
        "rms": {"scale": one},
        "BatchNorm_0": {"bias": one},
        "head": {"bias": one},
        "Dense_0": {"kernel": one, "bias": one, "scale": one},
    }
    mask = sam_optax.normalization_mask(params)
    assert {name for name in mask if any(mask[name].values())} == {"ln", "rms", "BatchNorm_0"}
    assert all(mask["ln"].values())


def test_layerwise_ascent_on_a_crowd_of_small_leaves_among_others():
    rng = np.random.default_rng(0)
    shapes = [(2, 2)] * 10 + [(3,)] + [(2, 2)] * 25 + [(5,)] * 16
    g, w = ([rng.normal(size=s).astype(np.float32) for s in shapes] for _ in range(2))
    g[3], g[4] = 0 * g[3], 1e-30 * g[4]
    edges = np.cumsum([0] + [x.size for x in g])
    expected = reference.Layerwise([*map(slice, edges, edges[1:])], 1e31)
    direction, _ = jax.jit(sam_optax.layerwise_ascent().update)(g, optax.EmptyState(), w)
    wanted = expected.direction(problem.flat(g), problem.flat(w), 1, None)
    np.testing.assert_allclose(problem.flat(direction), wanted, rtol=1e-5)
