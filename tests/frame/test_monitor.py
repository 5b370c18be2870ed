"""`metrics` reports what a float64 reference finds, and measuring changes no step."""

import collections

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import sam_optax
from tests import problem, reference, stateful_problem, test_nnx
from tests.family import BY_NAME, METHODS, RHO, assert_follows, each_thoroughly
from tests.frame.test_cheap_ascent import cheap_step, expected
from tests.frame.test_lowering import computed_branches, lower

SAM = BY_NAME["sam"]


def steered_run(grad_fns, warmup=1):
    """The reference's measures of each step, at an angle of 0.6."""
    steered = reference.Steered(warmup=warmup, on_own_rows=hasattr(grad_fns[0][0], "ascent"))
    rule, found = reference.sam(steered, ascent=steered), []

    def step(w, of_shards):
        found.append(reference.measures(w, *of_shards, steered(len(found))))
        return rule(w, of_shards)

    reference.train(step, problem.W0, grad_fns)
    return found


@each_thoroughly(METHODS)
def test_the_path_is_the_same_and_the_cost_is_counted(method):
    path, _, state = method.train(method.optimizer(monitor=True))
    assert_follows(path, method.expected())
    found = jax.jit(sam_optax.metrics)(state)
    radius = steered_run(problem.numpy_grad_fns())[-1]["radius"] if method.steers else RHO
    assert found["radius"] == pytest.approx(radius, rel=1e-3 if method.steers else 1e-6)
    assert found["gradients_per_step"] == pytest.approx(1 + method.extra_gradients / problem.STEPS)
    # One scalar each for the angle, growth, relative radius, gradient's norm and cost.
    assert optax.tree.size(state) <= optax.tree.size(method.optimizer().init(problem.params())) + 5


@pytest.mark.parametrize(("rho", "scale"), [(RHO, 1.0), (1e-3, 1e25), (5.0, 1e-25)])
def test_the_measures(rho, scale):
    @jax.jit
    def measure(params):
        tx, grad_fn = (
            sam_optax.sam(rho, monitor=True),
            jax.grad(lambda p: scale * problem.loss(p, problem.batch(0))),
        )
        return sam_optax.metrics(tx.update(None, tx.init(params), params, grad_fn=grad_fn)[1])

    wanted = reference.measures(problem.W0, *problem.numpy_grad_fns()[0], rho)
    wanted["gradient_norm"] *= scale
    wanted |= {"gradients_per_step": 2, "unperturbed_steps": 0}
    found = jax.tree.map(float, measure(problem.params()))
    assert found == pytest.approx(wanted, rel=1e-3, abs=0)


@pytest.mark.parametrize("is_cheap", [False, True])
def test_the_measures_of_each_step_of_a_steered_radius(is_cheap):
    steps, params = 3 * problem.STEPS, problem.params()
    tx = SAM.optimizer(rho=sam_optax.AutoRadius(0.6, warmup_steps=12))
    step, state = jax.jit((cheap_step if is_cheap else problem.make_step)(tx)), tx.init(params)
    grad_fns = (
        problem.numpy_cheap_grad_fns(steps=steps) if is_cheap else problem.numpy_grad_fns() * 3
    )
    for t, wanted in enumerate(steered_run(grad_fns, warmup=12)):
        params, state = step(params, state, problem.batch(t % problem.STEPS))
        found = {name: float(sam_optax.metrics(state)[name]) for name in wanted}
        # The first angles are little more than the round-off of float32 gradients.
        assert found == pytest.approx(wanted, rel=1e-3, abs=1e-6), t


def test_with_a_cheap_ascent_the_angle_costs_one_more_gradient_of_its_rows():
    tx, calls = SAM.optimizer(monitor=True), collections.Counter()
    path, _, state = SAM.train(tx, step=jax.jit(cheap_step(tx, calls)))
    assert_follows(path, expected(SAM))
    jax.effects_barrier()
    assert calls == {"whole": 7, "part": 14}
    assert sam_optax.metrics(state)["gradients_per_step"] == pytest.approx(1 + 2 / 2)


@pytest.mark.parametrize("rho", ["auto", "held_out"])
def test_a_steered_radius_leaves_no_branch_on_an_accelerator(rho):
    tx = SAM.optimizer(rho=rho)
    module = lower(cheap_step(tx), tx, "cuda")
    assert "stablehlo.while" not in module
    assert not computed_branches(module)
    assert module.count("stablehlo.tanh") == 3


def test_metrics_of_an_nnx_optimiser():
    model, optimizer = test_nnx.create(SAM.optimizer(monitor=True))
    _, output = nnx.jit(test_nnx.step)(model, optimizer, problem.batch(0))
    grad_fn = stateful_problem.numpy_grad_fn(0, kept=np.asarray(output) != 0)
    wanted = reference.measures(problem.W0, grad_fn, RHO)
    wanted |= {"gradients_per_step": 2, "unperturbed_steps": 0}
    found = sam_optax.metrics(optimizer.opt_state)
    assert all(isinstance(x, jax.Array) for x in found.values())
    assert jax.tree.map(float, found) == pytest.approx(wanted, rel=1e-4)


def test_a_method_that_measures_nothing_is_refused_and_a_baseline_has_no_metrics():
    with pytest.raises(ValueError, match="`monitor=True`"):
        sam_optax.metrics(sam_optax.sam().init(jnp.ones(2)))
    assert sam_optax.metrics(optax.adam(0.1).init(jnp.ones(2))) == {}


@pytest.mark.parametrize("way", ["a scan", "a list"])
def test_a_cheap_ascent_s_cost_beside_a_grad_fn_that_accumulates_or_takes_notes(way):
    tx, w, x, notes = sam_optax.sam(monitor=True), jnp.ones((4, 4)), jnp.ones((32, 4)), []
    gradient = jax.grad(lambda w, x: jnp.mean(jnp.tanh(x @ w)))

    def whole(p):
        if way == "a list":
            return notes.append(p) or gradient(p, x)
        return jax.lax.scan(lambda g, x: (g + gradient(p, x), None), 0 * p, x.reshape(8, 4, 4))[0]

    keywords = {"grad_fn": whole, "ascent_grad_fn": lambda p: gradient(p, x[:2])}
    _, state = jax.jit(lambda state: tx.update(None, state, w, **keywords))(tx.init(w))
    assert sam_optax.metrics(state)["gradients_per_step"] == 1 + 2 / 16
