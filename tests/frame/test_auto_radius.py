"""`rho="auto"` follows its float64 statement, and stays sound where the loss tells it nothing."""

import pickle

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from numpy.linalg import norm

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


def shares_of_the_limits(tx, state, angle, steps):
    """On each step, the larger of the measure over its target and of `‖ε̂‖` over `‖w‖/4`.

    The weights and the batch stay as they are, so by the guide's rule this comes to rest at 1.
    """
    grad_fn, params = problem.grad_fn(problem.batch(0)), problem.params()

    def step(state, _):
        state = tx.update(None, state, params, grad_fn=grad_fn)[1]
        return state, sam_optax.metrics(state)

    log = jax.lax.scan(step, state, length=steps)[1]
    measure = log["angle"] + abs(np.log(np.where(log["growth"] > 0, log["growth"], 1))) / 3
    return np.maximum(measure / angle, log["relative_radius"] / 0.25)


@each_thoroughly([method for method in METHODS if not method.wraps and method.name != "cram"])
def test_every_method_finds_its_range_from_below(method):
    tx = method.optimizer(rho=AUTO)
    shares = shares_of_the_limits(tx, tx.init(problem.params()), AUTO.angle, steps=200)
    assert shares[0] < 1e-5
    assert shares.max() < 1.001
    assert shares[-1] == pytest.approx(1, abs=1e-3)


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


@pytest.mark.parametrize("is_cheap", [False, True])
def test_at_a_domain_s_edge_the_radius_starts_again_and_rises_more_slowly(is_cheap):
    w, g, steps = np.array([0.01, 1.0]), -np.ones(2), 200
    tx = sam_optax.sam(sam_optax.AutoRadius(warmup_steps=0))
    gradient = jax.grad(lambda p: -jnp.sum(jnp.sqrt(p) ** 2))  # `g` as far as zero, and then NaN.

    def step(state, _):
        keywords = {"ascent_grad_fn": gradient} if is_cheap else {}
        u, state = tx.update(None, state, jnp.asarray(w), grad_fn=gradient, **keywords)
        return state, (u, sam_optax.metrics(state)["radius"])

    u, radius = jax.lax.scan(step, tx.init(jnp.asarray(w)), length=steps)[1]

    # The gradient does not turn, so each radius is the last times the tenth root of the largest
    # ratio: 100 at first, and 2 after a failure. A step that fails measures nothing, so the one
    # after it counts twice.
    start, edge = 1e-4 * norm(w), w[0] * norm(g)
    first = start * 100 ** (np.arange(1, steps) / 10)
    later = start * 2 ** (np.arange(2, steps) / 10)
    first, later = ([0, *rise[: np.argmax(rise > edge) + 1]] for rise in (first, later))
    wanted = np.array(first + later * steps)[:steps]
    np.testing.assert_allclose(radius, wanted, rtol=1e-4)
    (failures,) = np.nonzero(wanted > edge)
    assert failures.tolist() == [11, 83, 155]  # The edge is at 141 starts: under 100^1.1 and 2^7.2.
    instead = 0 if is_cheap else g
    np.testing.assert_allclose(u, np.where(wanted[:, None] > edge, instead, g), rtol=1e-6)


@pytest.mark.parametrize("fraction", [None, 1 / 4])
def test_probabilities_are_learnt_though_the_perturbation_crosses_zero(fraction):
    truth, start = np.array([0.03, 0.17, 0.3, 0.5]), jnp.full(4, 0.25)
    batches = truth * np.random.default_rng(0).uniform(0.5, 1.5, (600, 32, 4))
    method = sam_optax.sam(sam_optax.AutoRadius(1.0, warmup_steps=0))
    tx = optax.chain(method, optax.trace(0.0), optax.adam(1e-3))  # The trace keeps each `u`.

    def loss(p, counts):
        return jnp.mean(jnp.sum((jnp.sqrt(p) - jnp.sqrt(counts)) ** 2, axis=1))

    def step(carry, counts):
        p, state, _ = sam_optax.step(tx, loss, *carry, counts, ascent_fraction=fraction)
        return (p, state), (carry[0], sam_optax.metrics(state)["radius"], state[1].trace)

    path, radii, us = map(np.float64, jax.lax.scan(step, (start, tx.init(start)), batches)[1])

    def gradient(p, counts):
        return 1 - np.sqrt(counts / p).mean(axis=0)

    has_crossed = []
    for t, (p, radius, u, counts) in enumerate(zip(path, radii, us, batches, strict=True)):
        g = gradient(p, sam_optax.subbatch(counts, fraction or 1, t))
        top = p + radius * reference.dual(g)
        has_crossed.append(top.min() < 0)
        instead = 0 if fraction else g
        wanted = instead if has_crossed[-1] else gradient(top, counts)
        np.testing.assert_allclose(u, wanted, rtol=1e-3, atol=1e-4, err_msg=f"step {t}")
    assert any(has_crossed)
    np.testing.assert_array_equal(radii == 0, [True, *has_crossed[:-1]])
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
    steered = reference.Steered(reference.Unnormalized(), angle=0.05, warmup=1, on_own_rows=True)
    rule = reference.sam(steered, ascent=steered)
    for _ in range(5):
        rule(flat(w), [lambda p: p])
    assert usual == pytest.approx(steered.rho * norm(w), rel=1e-3)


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
