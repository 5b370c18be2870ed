"""ε̂ from half of the batch, and the descent from all of it."""

import collections

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import sam_optax
from sam_optax import subbatch
from tests import problem, reference, stateful_problem, test_linen, test_nnx
from tests.family import BY_NAME, METHODS, RHO, assert_follows, each, each_thoroughly
from tests.frame.devices import layouts
from tests.problem import STEPS, flat

SAM, LOOKSAM = BY_NAME["sam"], BY_NAME["looksam"]


def expected(method, shards=1, moving=False, **options):
    options |= {"on_own_rows": True} if method.steers else {}
    step = method.reference(RHO, **options)
    path = reference.train(step, problem.W0, problem.numpy_cheap_grad_fns(shards, moving=moving))
    # A steered radius is still small after seven steps, so its two paths are nearer.
    assert abs(path - method.expected(shards=shards)).max() > (4e-4 if method.steers else 5e-4)
    return path


def cheap_step(tx, calls=None, give_grads=False, **keywords):
    def counted(name, batch):
        def grad_fn(p):
            if calls is not None:
                jax.debug.callback(lambda: calls.update([name]))
            return problem.grad_fn(batch)(p)

        return grad_fn

    def step(params, state, batch):
        whole, part = counted("whole", batch), counted("part", subbatch(batch, 1 / 2))
        grads = problem.grad_fn(batch)(params) if give_grads else None
        updates, state = tx.update(
            grads, state, params, grad_fn=whole, ascent_grad_fn=part, **keywords
        )
        return optax.apply_updates(params, updates), state

    return step


# Over seven steps, where that is not seven of each.
EVALUATIONS = {
    "looksam": (10, 3),
    "look_layer_sam": (10, 3),
    "late_sam": (7, 5),
    "auto": (7, 14),
    "multistep_sam": (7, 14),
    **dict.fromkeys(["gsam", "gradient_norm_penalty", "custom_sam", "cram"], (14, 7)),
}


@each_thoroughly([method for method in METHODS if not method.wraps])
def test_trajectory_and_the_gradients_that_really_run(method):
    tx, calls = method.optimizer(), collections.Counter()
    path, _, _ = method.train(tx, step=jax.jit(cheap_step(tx, calls)))
    assert_follows(path, expected(method))
    jax.effects_barrier()
    assert (calls["whole"], calls["part"]) == EVALUATIONS.get(method.name, (STEPS, STEPS))


def test_grads_may_be_given_too():
    tx = LOOKSAM.optimizer()
    path, _, _ = LOOKSAM.train(tx, step=jax.jit(cheap_step(tx, give_grads=True)))
    assert_follows(path, expected(LOOKSAM))


@pytest.mark.devices
@each([SAM, BY_NAME["vasso"], LOOKSAM])
def test_each_shard_climbs_on_a_part_of_its_own(method):
    tx = method.optimizer(axis_name="data")
    path, _, _ = method.train(tx, step=layouts.under_shard_map(cheap_step(tx)))
    assert_follows(path, expected(method, shards=4), shards=4)


def test_accumulation_after_the_method():
    tx = SAM.optimizer(optax.MultiSteps(problem.base_optimizer(), 2))
    step, params = jax.jit(cheap_step(tx)), problem.params()
    state = tx.init(params)
    for batch in zip(problem.XS.reshape(-1, 4, 8), problem.YS.reshape(-1, 4, 4), strict=True):
        params, state = step(params, state, batch)
    np.testing.assert_allclose(flat(params), expected(SAM, shards=2)[-1], atol=2e-5)


@each([SAM, LOOKSAM, BY_NAME["vasso"]])
def test_a_non_finite_gradient_of_the_whole_batch_shows_and_none_spoils_the_state(method):
    tx, w = method.optimizer(optax.identity(), monitor=True), jnp.array([1.0, 2.0])

    @jax.jit
    def update(g, part, second):
        def grad_fn(p):
            return second * jnp.nan_to_num(p) ** 3

        return tx.update(
            g * w**3, tx.init(w), w, grad_fn=grad_fn, ascent_grad_fn=lambda p: part * p
        )

    for i in range(3):
        u, state = update(*np.where(np.arange(3) == i, np.nan, 1.0))
        chex.assert_tree_all_finite(state)
        is_unused = i == 1 or (i == 0 and method is not LOOKSAM)
        assert np.isfinite(u).all() == is_unused


def test_no_grads_beside_leaves_that_are_not_floats():
    params, tx = {"w": jnp.ones(2, jnp.bfloat16), "n": jnp.arange(2)}, sam_optax.sam(0.5)
    grad_fn = jax.grad(lambda p: jnp.sum(p["w"] ** 2), allow_int=True)
    u, _ = tx.update(None, tx.init(params), params, grad_fn=grad_fn, ascent_grad_fn=grad_fn)
    chex.assert_trees_all_equal_shapes_and_dtypes(u, grad_fn(params))
    np.testing.assert_allclose(flat(u["w"]), 2 + 0.5**0.5, rtol=1e-2)


@pytest.mark.parametrize("wrap", [lambda x: x, lambda x: (x,)], ids=["bare", "tuple"])
def test_value_and_grad_gives_the_loss_at_the_top(wrap):
    function = sam_optax.value_and_grad(
        problem.loss, RHO, ascent_args=lambda b: wrap(subbatch(b, 0.5))
    )
    value, grads = jax.jit(function)(problem.params(), problem.batch(0))
    (whole,) = problem.numpy_cheap_grad_fns()[0]
    top = problem.W0 + RHO * reference.dual(whole.ascent(problem.W0))
    np.testing.assert_allclose(flat(grads), whole(top), atol=1e-5)
    np.testing.assert_allclose(
        value, problem.loss(problem.nested(top), problem.batch(0)), rtol=1e-5
    )


def test_ascent_args_that_lose_an_argument_are_refused():
    function = sam_optax.value_and_grad(lambda w, x, y: w * x * y, ascent_args=lambda x, y: x)
    with pytest.raises(TypeError, match="tuple of the loss's 2 other arguments"):
        function(1.0, 1.0, 1.0)


def linen_run(tx):
    @jax.jit
    def step(state, batch):
        key = jax.random.fold_in(jax.random.key(0), state.step)

        def grad_on(x, y):
            def loss_fn(params):
                variables = {"params": params, "batch_stats": state.batch_stats}
                output, new = state.apply_fn(variables, x, rngs=key, mutable="batch_stats")
                return stateful_problem.loss(output, y), (output, new["batch_stats"])

            return jax.grad(loss_fn, has_aux=True)

        whole, part = sam_optax.GradWithAux(grad_on(*batch)), grad_on(*subbatch(batch, 1 / 2))
        new = state.apply_gradients(grads=None, grad_fn=whole, ascent_grad_fn=lambda p: part(p)[0])
        return new.replace(batch_stats=whole.aux[1]), whole.aux[0], part(state.params)[1][0]

    state = test_linen.create(tx)
    for t in range(STEPS):
        state, *outputs = step(state, problem.batch(t))
        yield flat(state.params), state.batch_stats["norm"]["mean"], *outputs


def nnx_run(tx):
    @nnx.jit
    def step(model, optimizer, batch):
        _, part = test_nnx.loss_fn(nnx.clone(model), subbatch(batch, 1 / 2))
        _, whole = sam_optax.nnx.step(
            model,
            optimizer,
            test_nnx.loss_fn,
            batch,
            has_aux=True,
            ascent_args=lambda b: subbatch(b, 1 / 2),
        )
        return whole, part

    model, optimizer = test_nnx.create(tx)
    for t in range(STEPS):
        outputs = step(model, optimizer, problem.batch(t))
        yield test_nnx.weights(model), model.norm.mean[...], *outputs


@each([SAM, LOOKSAM])
@pytest.mark.parametrize("run", [linen_run, nnx_run])
def test_batchnorm_and_dropout_move_once_from_the_descent_s_pass(method, run):
    weights, means, *outputs = zip(*run(method.optimizer()), strict=True)
    kept, kept_in_part = (np.array(x) != 0 for x in outputs)
    assert len({mask.tobytes() for mask in kept}) == STEPS
    points = {}

    def grad_fns(t):
        def whole(w):
            points[t] = w  # The last point is the one that is descended from.
            return stateful_problem.numpy_grad_fn(t, kept[t])(w)

        whole.ascent = stateful_problem.numpy_grad_fn(t, kept_in_part[t], slice(0, None, 2))
        return [whole]

    path = reference.train(method.reference(RHO), problem.W0, list(map(grad_fns, range(STEPS))))
    np.testing.assert_allclose(weights, path, atol=3e-5)
    mean, momentum = 0, stateful_problem.MOMENTUM
    for t in range(STEPS):
        hidden, _, _ = stateful_problem.forward(points[t], t, kept[t])
        mean = momentum * mean + (1 - momentum) * hidden.mean(0)
        np.testing.assert_allclose(means[t], mean, atol=1e-5)


def test_momentum_sam_says_that_it_has_no_use_for_it():
    tx, w = sam_optax.momentum_sam(optax.sgd(0.1), 0.1), jnp.ones(2)
    with pytest.raises(TypeError, match="`ascent_grad_fn`"):
        tx.update(w, tx.init(w), w, ascent_grad_fn=lambda p: p)
