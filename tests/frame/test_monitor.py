"""`metrics` reports what a float64 reference finds, and measuring changes no step."""

import collections

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from numpy.linalg import norm

import sam_optax
from tests import problem, reference, test_nnx
from tests.family import BY_NAME, METHODS, RHO, assert_follows, each_thoroughly
from tests.frame.test_cheap_ascent import cheap_step, expected
from tests.frame.test_lowering import computed_branches, lower

SAM = BY_NAME["sam"]


@each_thoroughly(METHODS)
def test_the_path_is_the_same_and_the_cost_is_counted(method):
    path, _, state = method.train(method.optimizer(monitor=True))
    assert_follows(path, method.expected())
    found = jax.jit(sam_optax.metrics)(state)
    assert 0 < found["radius"] < RHO if method.steers else found["radius"] == pytest.approx(RHO)
    assert found["gradients_per_step"] == pytest.approx(1 + method.extra_gradients / problem.STEPS)
    assert optax.tree.size(state) < optax.tree.size(method.optimizer().init(problem.params())) + 6


@pytest.mark.parametrize(("rho", "scale"), [(RHO, 1.0), (1e-3, 1e25), (5.0, 1e-25)])
def test_the_measures(rho, scale):
    @jax.jit
    def measure(params):
        tx, grad_fn = (
            sam_optax.sam(rho, monitor=True),
            jax.grad(lambda p: scale * problem.loss(p, problem.batch(0))),
        )
        return sam_optax.metrics(tx.update(None, tx.init(params), params, grad_fn=grad_fn)[1])

    g, g_s = reference.both_gradients(
        problem.W0, problem.numpy_grad_fns()[0], rho, reference.Ascent(), 1
    )
    assert jax.tree.map(float, measure(problem.params())) == pytest.approx(
        {
            "radius": rho,
            "gradients_per_step": 2,
            "unperturbed_steps": 0,
            "angle": np.arccos(g @ g_s / norm(g) / norm(g_s)),
            "growth": norm(g_s) / norm(g),
            "relative_radius": rho / norm(problem.W0),
            "gradient_norm": scale * norm(g),
        },
        rel=1e-3,
        abs=0,
    )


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
    nnx.jit(test_nnx.step)(model, optimizer, problem.batch(0))
    found = sam_optax.metrics(optimizer.opt_state)
    assert found.pop("unperturbed_steps") == 0
    assert all(isinstance(x, jax.Array) and x > 0 for x in found.values())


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
