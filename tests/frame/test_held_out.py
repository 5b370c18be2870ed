"""`rho="held_out"` aims where its float64 statement does, in every kind of loop."""

import pickle

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx, serialization

import sam_optax
from sam_optax import metrics, report_losses
from tests import problem, reference, test_nnx
from tests.family import BY_NAME, METHODS, each_thoroughly
from tests.frame.devices import layouts
from tests.frame.test_auto_radius import shares_of_the_limits
from tests.frame.test_cheap_ascent import cheap_step
from tests.problem import STEPS, flat

SAM = BY_NAME["sam"]
LEARNING = [(2.0, 3.0), (1.0, 1.55), (0.4, 0.6), (0.02, 0.031)]
MEMORISING = [(2.0, 2.1), (1.5, 1.8), (1.2, 1.9), (0.6, 2.2), (0.2, 2.8)]


def angles(reports, report=report_losses):
    state, found = SAM.optimizer(rho="held_out").init(problem.params()), []
    for losses in reports:
        state = report(state, *losses)
        found.append(float(metrics(state)["target_angle"]))
    return np.array(found)


@pytest.mark.parametrize("report", [report_losses, jax.jit(report_losses)], ids=["bare", "jit"])
def test_the_angle_follows_the_rule(report):
    reports = np.random.default_rng(0).uniform(0.1, 2.5, (40, 2))
    np.testing.assert_allclose(angles(reports, report), reference.target_angles(reports), atol=1e-5)


@pytest.mark.parametrize(
    "reports",
    [LEARNING, [(1, 1), (0.97, 1.02), (1.0, 1.03)], [(1, 1), (1.1, 3)], [(-1, -1), (-5, -4.98)]],
    ids=["both fall", "a plateau", "a stall", "a negative loss"],
)
def test_it_is_near_nothing_while_the_model_does_not_overfit(reports):
    np.testing.assert_allclose(angles(reports), 0.01, rtol=1e-6)  # The least that there is.


def test_it_opens_when_the_model_memorises_and_closes_when_that_stops():
    found = angles(MEMORISING + [(1.0, 1.05)] * 6)
    assert found[4] > 1
    # Each later report halves the way to the least angle.
    np.testing.assert_allclose(found[4:], 0.01 + (found[4] - 0.01) / 2 ** np.arange(7), rtol=1e-5)


def test_it_opens_for_a_loss_that_passes_zero():
    # Halfway from the least angle to the widest.
    assert angles([(0.1, 0.1), (-3, -0.5)])[1] == pytest.approx((0.01 + 1.2) / 2)


@pytest.mark.devices
def test_the_losses_may_be_on_another_device_than_the_state():
    state = jax.device_put(sam_optax.sam("held_out").init(jnp.ones(2)), jax.devices()[1])
    loss = jax.device_put(1.0, jax.devices()[0])
    assert metrics(report_losses(state, loss, loss))["reports"] == 1


@pytest.mark.parametrize("scales", [(1e-20, 1e-20), (1e20, 1e20), (1, 7)])
def test_the_scale_of_either_loss_does_not_matter(scales):
    np.testing.assert_allclose(angles(np.multiply(MEMORISING, scales)), angles(MEMORISING), 1e-4)


@pytest.mark.parametrize("bad", [(np.nan, 1.0), (1.0, np.inf)])
def test_a_report_that_is_not_finite_is_left_out(bad):
    found = angles([bad, *MEMORISING[:2], bad, *MEMORISING[2:]])
    assert found[0] == pytest.approx(sam_optax.AutoRadius().angle)
    np.testing.assert_array_equal(np.delete(found, [0, 3]), angles(MEMORISING))


@pytest.mark.parametrize("loss", [jnp.ones(8), None, (1.0, {})])
def test_what_is_not_one_number_is_refused(loss):
    with pytest.raises(TypeError, match="`held_out` must be one number"):
        report_losses(sam_optax.sam("held_out").init(jnp.ones(2)), 1.0, loss)


@pytest.mark.parametrize("tx", [optax.adam(0.1), sam_optax.sam(), sam_optax.sam("auto")])
def test_any_other_state_comes_back_as_it_is(tx):
    state = tx.init(jnp.ones(2))
    assert report_losses(state, 1.0, 2.0) is state


def run(step, params, state, rounds=range(5)):
    """Seven steps after each report."""
    paths = []
    for i in rounds:
        path, params, state = problem.train(step, params, report_losses(state, *MEMORISING[i]))
        paths.extend(path)
    return np.array(paths), params, state


@pytest.mark.parametrize("shards", [1, pytest.param(4, marks=pytest.mark.devices)])
def test_trajectory(shards):
    tx = SAM.optimizer(rho="held_out", axis_name="data" if shards > 1 else None)
    step = (layouts.under_shard_map if shards > 1 else jax.jit)(cheap_step(tx))
    path, _, state = run(step, problem.params(), tx.init(problem.params()))

    def expected(targets):
        steered = reference.Steered(on_own_rows=True)

        def radius(t):
            steered.angle = targets[t // STEPS]
            return steered(t)

        grad_fns = problem.numpy_cheap_grad_fns(shards, 5 * STEPS)
        return reference.train(reference.sam(radius, ascent=steered), problem.W0, grad_fns)

    np.testing.assert_allclose(path, expected(reference.target_angles(MEMORISING)), atol=3e-4)
    assert abs(path - expected([0.05] * 5)).max() > 3e-3
    assert metrics(state)["reports"] == 5


def test_before_any_report_it_is_auto():
    held_out, auto = (SAM.train(SAM.optimizer(rho=rho))[0] for rho in ("held_out", "auto"))
    np.testing.assert_allclose(held_out, auto, atol=1e-6)


@each_thoroughly(
    [method for method in METHODS if not method.wraps and method.name not in ("cram", "auto")]
)
@pytest.mark.parametrize("reports", [LEARNING, MEMORISING[:3]], ids=["learning", "memorising"])
def test_the_reports_reach_the_radius_of_every_method(method, reports):
    tx = method.optimizer(rho="held_out")
    state = tx.init(problem.params())
    for losses in reports:
        state = report_losses(state, *losses)
    shares = shares_of_the_limits(tx, state, reference.target_angles(reports)[-1], steps=300)
    assert shares[-1] == pytest.approx(1, abs=1e-3)


@pytest.mark.parametrize("way", ["pickle", "msgpack"])
def test_a_checkpoint_resumes_exactly(way):
    tx = SAM.optimizer(rho="held_out")
    step, fresh = jax.jit(cheap_step(tx)), (problem.params(), tx.init(problem.params()))
    saved = run(step, *fresh, range(2))[1:]
    if way == "pickle":
        restored = pickle.loads(pickle.dumps(saved))
    else:
        restored = serialization.from_bytes(fresh, serialization.to_bytes(saved))
    chex.assert_trees_all_equal(run(step, *restored, range(2, 5))[1:], run(step, *fresh)[1:])


def test_linen_and_nnx_follow_the_plain_loop():
    tx, wanted = SAM.optimizer(rho="held_out"), reference.target_angles(MEMORISING)[-1]
    state = sam_optax.linen.TrainState.create(apply_fn=None, params=problem.params(), tx=tx)
    model, optimizer = test_nnx.create(tx)
    linen_step = jax.jit(lambda state, batch: state.take_step(problem.loss, batch)[0])
    nnx_step = nnx.jit(lambda m, o, batch: sam_optax.nnx.step(m, o, test_nnx.plain_loss, batch))
    nnx_report = nnx.jit(lambda *args: report_losses(*args))
    for i, losses in enumerate(MEMORISING):
        state = report_losses(state, *losses)
        (nnx_report if i % 2 else report_losses)(optimizer, *losses)
        for t in range(STEPS):
            state = linen_step(state, problem.batch(t))
            nnx_step(model, optimizer, problem.batch(t))
    step = jax.jit(problem.make_step(tx))
    path, _, plain = run(step, problem.params(), tx.init(problem.params()))
    for weights in flat(state.params), test_nnx.weights(model):
        np.testing.assert_allclose(weights, path[-1], atol=1e-4)
    for found in metrics(state.opt_state), metrics(optimizer.opt_state):
        assert (found["target_angle"], found["reports"]) == (pytest.approx(wanted), 5)
        assert found["radius"] == pytest.approx(float(metrics(plain)["radius"]), rel=1e-3)


@pytest.mark.devices
def test_a_state_that_is_replicated_for_pmap_takes_a_report():
    tx = SAM.optimizer(rho="held_out")
    state = jax.pmap(lambda _: tx.init(problem.params()))(np.zeros(4))
    for losses in MEMORISING:
        state = report_losses(state, *losses)
    wanted = reference.target_angles(MEMORISING)[-1]
    found = jax.pmap(metrics)(state)["target_angle"]
    np.testing.assert_allclose(found, np.full(4, wanted), 1e-5, strict=False)


@pytest.mark.slow
@pytest.mark.parametrize("rho", ["auto", "held_out"])
def test_it_fits_a_sine(rho):
    from benchmarks.steering import tasks, training

    task = tasks.TASKS["sine"]
    assert training.score(task, training.train(task, rho, 0)[0], training.load(task).test) < 2e-3
