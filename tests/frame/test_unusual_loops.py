"""Wrappers, dtypes and debugging modes that are rare, but must work."""

import pickle

import cloudpickle
import jax
import jax.numpy as jnp
import numpy as np
import optax

import sam_optax
from tests import problem, reference
from tests.family import BY_NAME, RHO, assert_follows, each, every_method
from tests.problem import flat


@each([BY_NAME["sam"], BY_NAME["looksam"]])
def test_lookahead_after_a_method_is_sam_at_the_fast_weights(method):
    tx = method.optimizer(optax.lookahead(optax.sgd(0.1), sync_period=2, slow_step_size=0.5))

    @jax.jit
    def step(params, state, batch):
        grad_fn = problem.grad_fn(batch)
        updates, state = tx.update(grad_fn(params.fast), state, params, grad_fn=grad_fn)
        return optax.apply_updates(params, updates), state

    params = optax.LookaheadParams.init_synced(problem.params())
    path, _, _ = problem.train(step, params, tx.init(params), read=lambda _, p: p.fast)
    fast, slow, rule = problem.W0, problem.W0, method.reference(RHO)
    for t, grad_fns in enumerate(problem.numpy_grad_fns()):
        fast = fast - 0.1 * rule(fast, grad_fns)
        if t % 2:
            fast = slow = (fast + slow) / 2
        np.testing.assert_allclose(path[t], fast, atol=2e-5)


def test_momentum_sam_around_multi_steps():
    tx = sam_optax.momentum_sam(optax.MultiSteps(optax.sgd(0.1), 2), RHO)
    path, _, _ = BY_NAME["momentum_sam"].train(tx)
    w, total, rule = problem.W0, 0, reference.momentum_sam(RHO)
    for t, grad_fns in enumerate(problem.numpy_grad_fns()):
        total = total + rule(w, grad_fns)
        if t % 2:
            w, total = w - 0.1 * total / 2, 0
        np.testing.assert_allclose(path[t], w, atol=2e-5)


def test_momentum_sam_drifts_no_more_with_bfloat16_gradients():
    tx, w = sam_optax.momentum_sam(optax.sgd(0.0), 0.3), jnp.linspace(-1, 1, 64)

    def drift(dtype):
        def step(carry, g):
            updates, state = tx.update(g, carry[1], carry[0])
            return (optax.apply_updates(carry[0], updates), state), None

        grads = jnp.asarray(np.random.default_rng(0).normal(size=(5000, 64)), dtype)
        (params, state), _ = jax.lax.scan(step, (w, tx.init(w)), grads)
        return abs(sam_optax.eval_params(state, params) - w).max()

    assert drift(jnp.bfloat16) < 2 * drift(jnp.float32) < 1e-4


@every_method
def test_a_healthy_step_passes_debug_nans_without_jit(method):
    tx, w = method.optimizer(optax.sgd(0.1), mask=True), jnp.array([3.0, 4.0])
    state = tx.init(w)
    with jax.debug_nans(True), jax.disable_jit():
        for g in (w, w, w, 0 * w):
            u, state = tx.update(g, state, w, grad_fn=lambda p: p)
            assert np.isfinite(u).all()


@each([BY_NAME[name] for name in ("sam", "looksam", "gsam", "momentum_sam")])
def test_a_float8_leaf_outside_the_mask_passes_through(method):
    params = {"w": jnp.array([3.0, 4.0]), "q": jnp.ones(2, jnp.float8_e4m3fn)}
    tx = method.optimizer(optax.identity(), mask={"w": True, "q": False})
    update = jax.jit(lambda p: tx.update(p, tx.init(p), p, grad_fn=lambda moved: moved)[0])
    u = update(params)
    assert u["q"].dtype == jnp.float8_e4m3fn
    np.testing.assert_array_equal(flat(u["q"]), 1)
    step = -RHO if method.wraps else RHO
    np.testing.assert_allclose(u["w"], np.array([3, 4]) * (1 + step / 5), rtol=2e-3)


@every_method
def test_strict_dtype_promotion(method):
    tx, params = method.optimizer(monitor=True), problem.params()
    with jax.numpy_dtype_promotion("strict"):
        traced = jax.jit(problem.make_step(tx)).trace(params, tx.init(params), problem.batch(0))
    assert traced.out_info[0]["dense"]["bias"].dtype == jnp.float32


def test_an_optimiser_survives_cloudpickle():
    tx = pickle.loads(cloudpickle.dumps(BY_NAME["looksam"].optimizer()))
    assert_follows(BY_NAME["looksam"].train(tx)[0], BY_NAME["looksam"].expected())
