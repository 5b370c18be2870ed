"""`rho="auto"` follows its float64 statement, and stays sound where the loss tells it nothing."""

import pickle

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import sam_optax
from tests import problem, reference
from tests.family import ADAPTED, BY_NAME, METHODS, each_thoroughly
from tests.fixtures import SAVED_AT, STEERED
from tests.frame.devices import layouts
from tests.frame.test_cheap_ascent import cheap_step
from tests.problem import STEPS, flat

SAM, LONG, WARMUP = BY_NAME["sam"], 35, 12
AUTO = sam_optax.AutoRadius(0.6, warmup_steps=WARMUP)


def long_run(tx, step):
    params = problem.params()
    return problem.train(step, params, tx.init(params), [t % STEPS for t in range(LONG)])


def expected(name="sam", grad_fns=None, **settings):
    steered = reference.Steered(**{"warmup": WARMUP, **settings})
    rule = BY_NAME[name].reference(steered, ascent=steered)
    return reference.train(rule, problem.W0, grad_fns or problem.numpy_grad_fns() * (LONG // STEPS))


def assert_is_sam_s_path(path, wanted):
    np.testing.assert_allclose(path, wanted, atol=3e-4)
    plain = reference.train(reference.plain(), problem.W0, problem.numpy_grad_fns() * 5)
    assert abs(wanted - plain).max() > 0.05


@pytest.mark.parametrize(
    ("name", "inner"),
    [
        ("sam", reference.Ascent()),
        ("looksam_calibrated", reference.Ascent()),
        ("asam", reference.Adaptive(ADAPTED)),
    ],
)
def test_trajectory(name, inner):
    tx = BY_NAME[name].optimizer(rho=AUTO)
    assert_is_sam_s_path(
        long_run(tx, jax.jit(problem.make_step(tx)))[0], expected(name, inner=inner)
    )


@pytest.mark.parametrize("shards", [1, pytest.param(4, marks=pytest.mark.devices)])
def test_trajectory_with_a_cheap_ascent_and_another_angle(shards):
    tx = SAM.optimizer(
        rho=sam_optax.AutoRadius(0.4, warmup_steps=WARMUP), axis_name="data" if shards > 1 else None
    )
    # This also proves, by their types, that all the shards hold one radius.
    step = (layouts.under_shard_map if shards > 1 else jax.jit)(cheap_step(tx))
    grad_fns = problem.numpy_cheap_grad_fns(shards, LONG)
    wanted = expected("sam", grad_fns, angle=0.4, on_own_rows=True)
    assert_is_sam_s_path(long_run(tx, step)[0], wanted)


@each_thoroughly([method for method in METHODS if not method.wraps and method.name != "cram"])
def test_every_method_finds_its_range_from_below(method):
    tx = method.optimizer(optax.sgd(0.01), rho=AUTO)
    step, params, angles = jax.jit(problem.make_step(tx)), problem.params(), []
    state = tx.init(params)
    for _ in range(60):
        params, state = step(params, state, problem.batch(0))
        found = sam_optax.metrics(state)
        angles.append(float(found["angle"]))
    assert angles[0] < 1e-5
    assert max(angles) < 1
    assert angles[-1] > 0.05
    assert found["relative_radius"] < 0.26


def test_by_default_the_angle_is_gentle_and_the_warm_up_takes_128_steps():
    tx = SAM.optimizer(rho="auto")
    path = long_run(tx, jax.jit(problem.make_step(tx)))[0]
    np.testing.assert_allclose(path, expected(angle=0.05, warmup=128), atol=3e-5)
    for other in {"angle": 1e-3, "warmup": 128}, {"angle": 0.05, "warmup": 1}, {"warmup": 128}:
        assert abs(path - expected(**other)).max() > 1e-3


def scanned(tx, loss, w, steps):
    def step(carry, batch):
        grad_fn = jax.grad(lambda p: loss(p, batch))
        updates, state = tx.update(None, carry[1], carry[0], grad_fn=grad_fn)
        return (optax.apply_updates(carry[0], updates), state), sam_optax.metrics(state)

    return jax.lax.scan(step, (w, tx.init(w)), jnp.arange(steps))


def test_the_scales_of_the_weights_and_of_the_loss_do_not_matter():
    @jax.jit
    def final(c, k):
        def loss(v, t):
            batch = jnp.asarray(problem.XS)[t % STEPS], jnp.asarray(problem.YS)[t % STEPS]
            return k * problem.loss(optax.tree.scale(1 / c, v), batch)

        tx = optax.chain(sam_optax.sam(AUTO), optax.sgd(0.1 * c**2 / k))
        (v, _), log = scanned(tx, loss, optax.tree.scale(c, problem.params()), LONG)
        return optax.tree.scale(1 / c, v), log["radius"][-1] / c

    assert final(1.0, 1.0)[1] > 0.05
    for c, k in ((0.1, 1.0), (10.0, 1.0), (1.0, 1000.0)):
        np.testing.assert_allclose(flat(final(c, k)), flat(final(1.0, 1.0)), atol=2e-4)


@pytest.mark.parametrize(
    ("loss", "start"),
    [
        (jnp.sum, 1.0),
        (lambda w: 0 * jnp.sum(w), 1.0),
        (lambda w: jnp.sum(jax.nn.relu(w - 0.5)), 1.0),
        (lambda w: w @ w, 1.0),
        (lambda w: (w - 1) @ (w - 1), 0.0),
    ],
    ids=["linear", "flat", "a hinge that reaches zero", "a bowl at zero", "from zero weights"],
)
def test_it_stays_bounded_as_the_learning_rate_decays(loss, start):
    tx = optax.chain(sam_optax.sam("auto"), optax.sgd(optax.cosine_decay_schedule(0.01, 300)))
    (w, state), log = scanned(tx, lambda w, _: loss(w), start * jnp.array([1.0, 2.0]), 600)
    chex.assert_tree_all_finite((w, state, log))
    assert log["radius"].max() <= 0.25 * 5**0.5 * 1.001
    assert loss(w) <= loss(start * jnp.array([1.0, 2.0]))


def test_a_non_finite_batch_leaves_the_radius_alone():
    tx = SAM.optimizer(optax.apply_if_finite(problem.base_optimizer(), 5), rho="auto")
    step = jax.jit(problem.make_step(tx))
    _, params, state = SAM.train(tx, step=step)
    _, after = step(params, state, (problem.XS[0] * np.nan, problem.YS[0]))
    chex.assert_trees_all_equal(*(s[0].ascent_state.steering for s in (state, after)))
    chex.assert_tree_all_finite(after[0])


@pytest.mark.parametrize("fraction", [None, 1 / 4])
def test_probabilities_stay_finite_though_the_perturbation_crosses_zero(fraction):
    truth = jnp.array([0.03, 0.17, 0.3, 0.5])
    tx = optax.chain(sam_optax.sam(sam_optax.AutoRadius(1.0, warmup_steps=0)), optax.adam(1e-3))

    def loss(p, counts):
        return jnp.mean(jnp.sum((jnp.sqrt(p) - jnp.sqrt(counts)) ** 2, axis=1))

    def step(carry, key):
        counts = truth * jax.random.uniform(key, (32, 4), minval=0.5, maxval=1.5)
        p, state, _ = sam_optax.step(tx, loss, *carry, counts, ascent_fraction=fraction)
        return (p, state), p

    keys = jax.random.split(jax.random.key(0), 600)
    (_, state), path = jax.lax.scan(step, (truth, tx.init(truth)), keys)
    assert state[0].ascent_state.steering.has_range, "The perturbation never crossed."
    assert path.min() > 0
    np.testing.assert_allclose(path[-1], truth, atol=0.06)


@pytest.mark.parametrize("masked", [-1e9, -np.inf])
@pytest.mark.parametrize("name", ["sam", "asam"])
def test_a_buffer_among_the_weights_has_no_say(name, masked):
    tx = optax.chain(getattr(sam_optax, name)(AUTO), optax.sgd(0.1))
    buffer, w = jnp.array([0, masked, 0]), jnp.array([1.0, 2.0, -1.0])

    def run(params):
        def loss(p, _):
            scores = p["w"] + jax.lax.stop_gradient(p.get("mask", buffer))
            return -jax.nn.log_softmax(scores)[2] + 0.1 * jnp.sum(p["w"] ** 4)

        (params, _), log = scanned(tx, loss, params, 40)
        return params["w"], log["radius"][-1]

    apart, among = run({"w": w}), run({"w": w, "mask": buffer})
    np.testing.assert_allclose(flat(among), flat(apart), rtol=1e-4)
    assert apart[1] > 0.01


def test_an_ascent_whose_length_jumps_stays_within_its_limit():
    tx, w = sam_optax.usam(sam_optax.AutoRadius(warmup_steps=0)), jnp.array([3.0, 4.0])

    @jax.jit
    def step(state, jump):
        grad_fn = sam_optax.GradWithAux(lambda p: (p, jnp.linalg.norm(p - w)))
        _, state = tx.update(None, state, w, grad_fn=grad_fn, ascent_grad_fn=lambda p: jump * p)
        return state, grad_fn.aux

    state = tx.init(w)
    for _ in range(5):
        state, _ = step(state, 1.0)
    usual, jumped = (float(step(state, jump)[1]) for jump in (1.0, 1e4))
    assert jumped == pytest.approx(2 * usual, rel=1e-3)
    assert usual > 0.001


def test_saved_state_resumes_at_the_radius_that_it_holds():
    tx = SAM.optimizer(rho=sam_optax.AutoRadius(warmup_steps=0))
    step, kept = jax.jit(problem.make_step(tx)), pickle.loads(STEERED.read_bytes())
    _, _, state = problem.train(step, kept["params"], kept["opt_state"], [SAVED_AT])
    assert state[0].radius == kept["opt_state"][0].ascent_state.steering.next_radius > 0


@pytest.mark.parametrize(
    "make",
    [
        lambda: sam_optax.momentum_sam(optax.sgd(0.1), "auto"),
        lambda: sam_optax.value_and_grad(jnp.sum, "auto"),
        lambda: sam_optax.perturbation(sam_optax.AutoRadius()),
    ],
)
def test_what_cannot_steer_says_so(make):
    with pytest.raises(TypeError, match='cannot take `rho="auto"`'):
        make()


def test_under_inject_hyperparams_and_check_setup():
    tx = optax.chain(optax.inject_hyperparams(sam_optax.sam)("auto"), optax.sgd(0.1))
    report = sam_optax.check_setup(
        tx, problem.params(), lambda p: problem.loss(p, problem.batch(0))
    )
    assert 0 < report.radius < 0.01
    assert "steers itself" in str(report)
