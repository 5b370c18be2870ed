"""What holds for every method on one device. `family.py` lists the methods."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import sam_optax
from tests import problem, reference
from tests.family import (
    COMBINATIONS,
    METHODS,
    RHO,
    assert_follows,
    each,
    every_combination,
    every_method,
)


def own_trees(state):
    return [optax.tree.get(state, name) for name in ("g_v", "mean_grad", "momentum_grad")]


@each(METHODS + COMBINATIONS)
def test_float64_trajectory_and_gradients_that_really_run(method, x64):
    tx, calls = method.optimizer(), []

    def counted_step(params, state, batch):
        def counted(p):
            jax.debug.callback(lambda: calls.append(1))
            return problem.grad_fn(batch)(p)

        grads = problem.grad_fn(batch)(params)
        updates, state = tx.update(grads, state, params=params, grad_fn=counted, unknown=1)
        return optax.apply_updates(params, updates), state

    path, _, state = method.train(tx, problem.params(jnp.float64), jax.jit(counted_step))
    assert_follows(path, method.expected(), tolerance=1e-12)
    jax.effects_barrier()
    assert len(calls) == method.extra_gradients
    assert optax.tree.get(state, "step") == problem.STEPS


@every_combination
def test_mask_schedule_donation_and_one_compilation(method):
    schedule = optax.linear_schedule(RHO, 2 * RHO, problem.STEPS)
    # A prefix tree: one flag stands for both of the norm layer's leaves.
    tx = method.optimizer(
        rho=schedule, mask={"dense": {"bias": False, "kernel": True}, "norm": False}
    )
    chex.clear_trace_counter()
    step = jax.jit(chex.assert_max_traces(problem.make_step(tx), n=1), donate_argnums=(0, 1))
    path, _, _ = method.train(tx, step=step)
    assert_follows(path, method.expected(rho=schedule, mask=problem.indicator(problem.KERNEL)))


@every_combination
def test_inject_hyperparams_under_scan(method):
    tx, params = method.optimizer(rho=0.01, inject=True), problem.params()
    state = tx.init(params)
    state = state if method.steers else optax.tree.set(state, rho=jnp.float32(RHO))

    def body(carry, batch):
        params, state = problem.make_step(tx)(*carry, batch)
        return (params, state), method.weights(state, params)

    _, path = jax.lax.scan(body, (params, state), (problem.XS, problem.YS))
    path = np.concatenate([x.reshape(problem.STEPS, -1) for x in jax.tree.leaves(path)], axis=1)
    assert_follows(path, method.expected())


@every_combination
def test_zero_and_non_finite_gradients(method):
    tx, params = method.optimizer(optax.identity()), problem.params()

    @jax.jit
    def update(state, first, second):
        """Each pass's gradient is multiplied, entry by entry, by a vector."""

        def times(factors, p):
            grads = problem.grad_fn(problem.batch(0))(p)
            # The second pass is finite by itself, whatever the first made of the weights.
            return jax.tree.map(lambda f, g: f * jnp.nan_to_num(g), factors, grads)

        return tx.update(times(first, params), state, params, grad_fn=lambda p: times(second, p))

    ones, zeros = problem.nested(np.ones(44)), problem.nested(np.zeros(44))
    state = tx.init(params)
    for _ in range(3):
        u, state = update(state, zeros, zeros)
        assert not problem.flat(u).any()
        chex.assert_tree_all_finite(state)

    one_zero_leaf = problem.nested(1 - problem.indicator(problem.KERNEL))
    for bad in (np.nan, np.inf):
        spoiled = problem.nested(np.where(np.arange(44) == 1, bad, 1))
        for _ in range(4):
            for first, second in ((spoiled, ones), (ones, spoiled)):
                u, after = update(state, first, second)
                took_second = optax.tree.get(after, "num_second_grads") != optax.tree.get(
                    state, "num_second_grads"
                )
                if first is spoiled or took_second:
                    # A radius that the user did not choose is blamed, and `g` is used.
                    blames_radius = method.steers and first is ones and after[0].radius > 0
                    assert np.isfinite(problem.flat(u)).all() == blames_radius
                    chex.assert_trees_all_equal(own_trees(after), own_trees(state))
                    chex.assert_tree_all_finite(after)
                    chex.assert_tree_all_finite(update(after, ones, ones))
            u, state = update(state, one_zero_leaf, one_zero_leaf)
            chex.assert_tree_all_finite((u, state))
    assert all(tree is None or problem.flat(tree).any() for tree in own_trees(state))


@every_combination
def test_mixed_dtypes_are_kept_beside_leaves_that_cannot_be_perturbed(method, x64):
    dtypes = [jnp.bfloat16, jnp.float32, jnp.float16, jnp.float64]
    leaves, structure = jax.tree.flatten(problem.params())
    params = structure.unflatten(w.astype(d) for w, d in zip(leaves, dtypes, strict=True))
    params |= {"none": None, "int": jnp.arange(3), "empty": jnp.zeros((0, 2))}
    wide = jax.tree.map(lambda w: w.dtype.itemsize > 2, params)  # All that `momentum_sam` takes.
    tx = method.optimizer(optax.identity(), **({"mask": wide} if method.wraps else {}))
    chex.clear_trace_counter()

    @jax.jit
    @chex.assert_max_traces(n=1)
    def update(state):
        grad_fn = jax.grad(lambda p: problem.loss(p, problem.batch(0)), allow_int=True)
        grads = grad_fn(params)
        u, state = tx.update(grads, state, params, grad_fn=grad_fn)
        assert jax.tree.map(lambda x: x.dtype, u) == jax.tree.map(lambda x: x.dtype, grads)
        return {"dense": u["dense"], "norm": u["norm"]}, state

    state = first = tx.init(params)
    assert all(x.size for x in jax.tree.leaves(state)), "Orbax refuses empty arrays"
    w, grad_fns = problem.flat([params["dense"], params["norm"]]), problem.numpy_grad_fns()[0]
    expected = method.reference(RHO)
    for _ in range(1 if method.wraps else 4):
        u, state = update(state)
        chex.assert_trees_all_equal_shapes_and_dtypes(state, first)
        want = expected(w, grad_fns)
        if method.wraps:
            want = want - RHO * want / np.linalg.norm(want)
        np.testing.assert_allclose(problem.flat(u), want, rtol=0.04, atol=0.02)


@every_method
def test_state_is_small_and_works_with_optax_tree(method):
    tx, params = method.optimizer(optax.adam(1e-3)), problem.params()
    state = tx.init(params)
    assert optax.tree.get(state, "count") == 0
    assert sum(x.size for x in jax.tree.leaves(state) if x.ndim) == 44 * (2 + method.trees)
    marked = optax.tree.map_params(tx, lambda x: x + 1, state)
    assert problem.flat(marked).sum() == 44 * (2 + method.trees)


@every_method
@pytest.mark.parametrize("params", [{}, {"empty": np.zeros(0, np.float32), "none": None}])
def test_nothing_to_train(method, params):
    tx = method.optimizer(optax.identity())
    u, state = tx.update(params, tx.init(params), params, grad_fn=lambda p: p)
    chex.assert_trees_all_equal(u, params)
    assert optax.tree.get(state, "step") == 1


@every_method
def test_an_all_false_mask_is_refused(method):
    with pytest.raises(sam_optax.SetupError, match="`mask` selects no"):
        method.optimizer(mask=False).init(problem.params())


@every_combination
def test_complex_leaves_act_as_pairs_of_reals(method):
    """The reference works on complex vectors too, with the real inner product."""
    phases = np.exp(1j * np.linspace(0, 3, 44))
    curvature, w0 = np.linspace(0.5, 4, 44), problem.W0 * phases
    tx, params = method.optimizer(), problem.nested(w0, jnp.complex64)

    def value_fn(p):
        w = jnp.concatenate([x.ravel() for x in jax.tree.leaves(p)])
        return 0.5 * jnp.sum(curvature * jnp.abs(w - 1) ** 2)

    def step(params, state, _):
        grads = jax.tree.map(jnp.conj, jax.grad(value_fn)(params))
        updates, state = tx.update(grads, state, params, value_fn=value_fn)
        return optax.apply_updates(params, updates), state

    path, _, _ = method.train(tx, params, jax.jit(step))
    grad_fns = [[lambda w: curvature * (w - 1)]] * problem.STEPS
    np.testing.assert_allclose(
        path, reference.train(method.reference(RHO), w0, grad_fns), atol=1e-4
    )
