"""bfloat16 weights, bfloat16 compute on float32 weights, and float16 with a loss scale."""

import functools

import chex
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax.training.dynamic_scale import DynamicScale

import sam_optax
from sam_optax.linen import TrainState
from tests import problem, reference
from tests.family import BY_NAME, RHO, each

SAM, LOOKSAM = BY_NAME["sam"], BY_NAME["looksam"]


class Model(nn.Module):
    """`problem`'s model, computing in `dtype` on float32 weights."""

    dtype: jnp.dtype

    @nn.compact
    def __call__(self, x):
        x = jnp.tanh(nn.Dense(4, dtype=self.dtype, name="dense")(x))
        stats = {"batch_stats": {"mean": jnp.zeros(4), "var": jnp.ones(4)}}
        affine = nn.BatchNorm(True, epsilon=0, dtype=self.dtype, parent=None)
        return affine.apply({"params": self.variables["params"]["norm"], **stats}, x)


def loss(params, batch, dtype):
    output = Model(dtype).apply({"params": params}, batch[0])
    assert output.dtype == dtype
    return 0.5 * jnp.mean(jnp.sum((output.astype(jnp.float32) - batch[1]) ** 2, axis=-1))


def assert_near(path, expected, plain, fraction):
    """Rounding moves `path` by only a fraction of what SAM does."""
    assert np.linalg.norm(path - expected) < fraction * np.linalg.norm(expected - plain)


@each([SAM, LOOKSAM, BY_NAME["momentum_sam"]])
def test_float32_weights_with_bfloat16_compute(method):
    tx = method.optimizer()

    @jax.jit
    def step(params, state, batch):
        grad_fn = jax.grad(lambda p: loss(p, batch, jnp.bfloat16))
        updates, state = tx.update(grad_fn(params), state, params, grad_fn=grad_fn)
        return optax.apply_updates(params, updates), state

    path, params, state = method.train(tx, step=step)
    assert_near(path, method.expected(), method.expected(rho=0.0), 0.1)
    chex.assert_trees_all_equal_dtypes((params, state), (problem.params(), tx.init(params)))


def test_float32_weights_keep_the_climb_through_a_cast_and_pay_for_no_rounding():
    rho, rng = 0.005, np.random.default_rng(0)
    w, g = (rng.normal(size=1_000_000).astype(np.float32) * std for std in (0.03, 1))
    tx = sam_optax.sam(rho)
    # This `grad_fn` hands back the point at which it is called.
    top = jax.jit(lambda g, w: tx.update(g, tx.init(w), w, grad_fn=lambda p: p)[0])
    before, after = (np.asarray(x.astype(jnp.bfloat16), float) for x in (w, top(g, w)))
    assert (after - before) @ g / (rho * np.linalg.norm(g)) == pytest.approx(1, abs=0.03)
    assert "xor" not in top.lower(g, w).as_text()


class State(TrainState):
    dynamic_scale: DynamicScale


@jax.jit
def scaled_step(state, batch):
    """The recipe of docs/guides/precision.md. It also returns DynamicScale's own flag."""
    scale = state.dynamic_scale
    scaled_grad = scale.value_and_grad(lambda p: loss(p, batch, jnp.float16))
    first = scaled_grad(state.params)
    state = state.apply_gradients(grads=first.grad, grad_fn=lambda p: scaled_grad(p).grad)
    finite = optax.tree.get(state.opt_state, "last_finite")
    lower = jnp.maximum(scale.scale * scale.backoff_factor, scale.minimum_scale)
    next_scale = optax.tree.where(
        finite, first.dynamic_scale, scale.replace(scale=lower, fin_steps=0)
    )
    return state.replace(dynamic_scale=next_scale), first.finite


@functools.cache
def guarded(name):
    return BY_NAME[name].optimizer(optax.apply_if_finite(problem.base_optimizer(), 100))


def with_scale(state, scale):
    return state.replace(
        dynamic_scale=DynamicScale(scale=jnp.float32(scale), fin_steps=jnp.int32(0))
    )


def create(method):
    tx = guarded(method.name)
    state = State.create(apply_fn=None, params=problem.params(), tx=tx, dynamic_scale=None)
    return state.replace(step=jnp.int32(0))


SCALE_FREE = ["sam", "looksam", "asam", "gsam", "gradient_norm_penalty", "multistep_sam"]
SCALE_DEPENDENT = ["usam", "look_layer_sam", "vasso", "friendly_sam", "momentum_sam"]
SCALES = [2.0**n for n in (10, 4, 12, 6, 11, 5, 9)]


@each([BY_NAME[name] for name in ["sam", "looksam", *SCALE_DEPENDENT]])
@pytest.mark.thorough
def test_dynamic_scale_s_gradients_give_the_reference_while_the_scale_changes(method):
    state, path = create(method), []
    for t, scale in enumerate(SCALES):
        state, _ = scaled_step(with_scale(state, scale), problem.batch(t))
        path.append(problem.flat(method.weights(state.opt_state, state.params)))
    assert_near(np.array(path), method.expected(), method.expected(rho=0.0), 0.02)


@each([BY_NAME[name] for name in [*SCALE_FREE, *SCALE_DEPENDENT]])
@pytest.mark.thorough
def test_which_methods_may_be_given_scaled_gradients(method):
    """Unscaling after the method is right for some only, so the docs say to do it before."""
    tx = method.optimizer(
        optax.chain(
            optax.GradientTransformationExtraArgs(
                optax.init_empty_state,
                lambda u, state, _, scale, **__: (optax.tree.scale(1 / scale, u), state),
            ),
            problem.base_optimizer(),
        )
    )

    @jax.jit
    def step(params, state, batch, scale):
        grad_fn = jax.grad(lambda p: scale * problem.loss(p, batch))
        updates, state = tx.update(grad_fn(params), state, params, grad_fn=grad_fn, scale=scale)
        return optax.apply_updates(params, updates), state

    scales = iter(SCALES)
    path, _, _ = method.train(tx, step=lambda *args: step(*args, next(scales)))
    is_right = np.allclose(path, method.expected(), rtol=0, atol=2e-5)
    assert is_right == (method.name not in SCALE_DEPENDENT)


@each([SAM, LOOKSAM, BY_NAME["vasso"]])
@pytest.mark.parametrize("overflowing", ["first", "second"])
def test_an_overflow_in_either_pass_skips_the_step_and_the_next_is_good(method, overflowing):
    state = create(method)
    for t in range(3):
        state, _ = scaled_step(with_scale(state, 1024), problem.batch(t))

    # The gradient is larger at w + ε̂, so as the scale rises the second pass overflows first.
    for scale in np.geomspace(2**14, 2**19, 100):
        skipped, first_is_finite = scaled_step(with_scale(state, scale), problem.batch(3))
        finite = optax.tree.get(skipped.opt_state, "last_finite")
        if not (first_is_finite if overflowing == "first" else finite):
            break
    assert (bool(finite), bool(first_is_finite)) == (False, overflowing == "second")
    assert skipped.dynamic_scale.scale == np.float32(scale) / 2
    for field in ("g_v", "mean_grad", "trace"):
        chex.assert_trees_all_equal(*(optax.tree.get(s.opt_state, field) for s in (skipped, state)))
    chex.assert_trees_all_equal(skipped.params, state.params)

    # The skipped step used up LookSAM's refresh, so it goes on with the g_v that it had.
    after, _ = scaled_step(skipped, problem.batch(4))
    grad_fns = [problem.numpy_grad_fns()[t] for t in (0, 1, 2, 4)]
    sam = method.reference(RHO, **({"k": 100} if method is LOOKSAM else {}))
    expected, plain = (reference.train(s, problem.W0, grad_fns) for s in (sam, reference.plain()))
    assert_near(problem.flat(after.params), expected[-1], plain[-1], 0.02)


def test_an_overflow_in_momentum_sam_s_one_pass_leaves_everything_in_place():
    state = create(BY_NAME["momentum_sam"])
    state, _ = scaled_step(with_scale(state, 1024), problem.batch(0))
    skipped, finite = scaled_step(with_scale(state, 2**24), problem.batch(1))
    assert not finite
    before, after = ((s.params, s.opt_state.momentum_grad) for s in (state, skipped))
    chex.assert_trees_all_close(after, before, rtol=0, atol=1e-7)
