"""`check_setup` names what is wrong with a chain, or says what it does."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from optax import chain

import sam_optax as s
from tests import problem
from tests.family import BY_NAME, METHODS, RHO, each_thoroughly

PARAMS = {"bias": jnp.zeros(3), "kernel": jnp.arange(6.0).reshape(2, 3)}
SGD, SAM, BIAS = optax.sgd(0.1), s.sam(), {"bias": True, "kernel": False}
MOMENTUM = s.momentum_sam(SGD, 0.1)


def loss(p):
    return jnp.sum(jnp.tanh(p["kernel"] + p["bias"] - 2) ** 2)


def accumulated(tx, k=2):
    return optax.MultiSteps(tx, k).gradient_transformation()


def accumulated_around(tx, k=2):
    wrapper = optax.MultiSteps(tx, k)
    return optax.GradientTransformationExtraArgs(wrapper.init, wrapper.update)


unheard_of = optax.stateless_with_tree_map(lambda g, _: jnp.sign(g))
# fmt: off
FAULTS = {
    "a clip that ordinary gradients never reach": (chain(optax.clip_by_global_norm(1e4), SAM, SGD), "clipped before `sam`"),
    "slight decay": (chain(optax.add_decayed_weights(1e-6), s.looksam(), SGD), "before `looksam`"),
    "freezing a leaf": (chain(optax.freeze(BIAS), SAM, SGD), "Put the method first"),
    "a transformation of the user's": (chain(unheard_of, SAM, SGD), "changes the gradient before"),
    "unscaling too early": (chain(optax.scale(1 / 1024), SAM, SGD), "changes the gradient before"),
    "accumulation around": (optax.MultiSteps(chain(SAM, SGD), 16), "accumulated around"),
    "after an optimiser that warms up": (chain(optax.adamw(optax.linear_schedule(0, 1e-3, 1000)), SAM), "Put the method first"),
    "two methods": (chain(s.asam(), s.gsam(), SGD), "two methods"),
    "a method before momentum_sam": (chain(SAM, MOMENTUM), "two methods"),
    "no method": (SGD, "no SAM method"),
    "no optimiser": (chain(SAM, optax.scale_by_adam()), "no optimiser after"),
    "no optimiser inside": (s.momentum_sam(optax.trace(0.9), 0.1), "no optimiser inside"),
    "an empty mask": (chain(s.sam(mask=False), SGD), "`mask` selects no"),
    "a scale after momentum_sam, at rate 0": (chain(s.momentum_sam(optax.sgd(0.0), 0.3), optax.scale(0.5)), "after `momentum_sam`"),
    "freezing after momentum_sam": (chain(MOMENTUM, optax.freeze(BIAS)), "after `momentum_sam`"),
    "a plateau rule after momentum_sam": (chain(MOMENTUM, optax.contrib.reduce_on_plateau()), "after `momentum_sam`"),
    "a slow schedule after momentum_sam": (chain(MOMENTUM, optax.scale_by_schedule(optax.cosine_decay_schedule(1.0, 10**5))), "after `momentum_sam`"),
    "an optimiser for some leaves only": (chain(SAM, optax.masked(SGD, BIAS)), "no optimiser after"),
    "no radius": (chain(s.sam(0.0), SGD), "`rho` is 0"),
    "no radius, as a NumPy scalar": (chain(s.sam(np.float32(0)), SGD), "`rho` is 0"),
    "no radius, injected": (chain(optax.inject_hyperparams(s.sam)(0.0), SGD), "`rho` is 0"),
    "a guard around": (optax.apply_if_finite(chain(SAM, SGD), 5), "misses the second gradient"),
    "zero_nans before": (chain(optax.zero_nans(), SAM, SGD), "Put the method first"),
}
SOUND = {
    "an idle step before": chain(optax.identity(), SAM, SGD),
    "an injected radius that starts at 0": chain(optax.inject_hyperparams(s.sam)(optax.join_schedules([lambda t: 0.0, lambda t: 0.1], [99])), SGD),
    "frozen leaves and a long accumulation": chain(s.sam(frozen=BIAS), optax.selective_transform(accumulated(SGD, 257), freeze_mask=BIAS)),
    "rate 0": chain(SAM, optax.sgd(0.0)),
    "noise and decay that outweigh the step": chain(SAM, optax.clip(1e-3), optax.add_decayed_weights(1.0), SGD, optax.add_noise(1.0, 0.0, 0)),
    "a line search": chain(SAM, optax.lbfgs()),
    "a plateau rule": chain(SAM, SGD, optax.contrib.reduce_on_plateau()),
    "muon": chain(SAM, optax.contrib.muon(0.01)),
    "schedule-free": chain(SAM, optax.contrib.schedule_free_adamw(0.01)),
    "guards on both sides": optax.apply_if_finite(chain(SAM, optax.apply_if_finite(SGD, 5)), 5),
    "named axes": chain(s.vasso(axis_name=("a", "b")), SGD),
    "accumulation around momentum_sam": optax.MultiSteps(MOMENTUM, 3),
    "a guard around momentum_sam": optax.apply_if_finite(MOMENTUM, 3),
    "freezing what momentum_sam leaves alone": chain(s.momentum_sam(SGD, 0.1, mask={"bias": False, "kernel": True}), optax.freeze(BIAS)),
}
# fmt: on


@pytest.mark.parametrize("name", FAULTS)
def test_a_fault_is_named(name):
    tx, message = FAULTS[name]
    with pytest.raises(s.SetupError, match=message):
        s.check_setup(tx, PARAMS, loss)


@pytest.mark.parametrize("name", SOUND)
@pytest.mark.slow
def test_an_unusual_but_sound_chain_passes(name):
    assert s.check_setup(SOUND[name], PARAMS, loss).perturbed_leaves


@pytest.mark.parametrize(
    ("loss_fn", "message"),
    [(lambda p: loss(PARAMS), "`loss_fn` does not use"), (lambda p: jnp.sqrt(-loss(p)), "finite")],
)
def test_a_faulty_loss_is_named(loss_fn, message):
    with pytest.raises(s.SetupError, match=message):
        s.check_setup(chain(SAM, SGD), PARAMS, loss_fn)


@each_thoroughly([*METHODS, BY_NAME["late_looksam"]])
@pytest.mark.thorough
def test_the_report(method):
    tx = method.optimizer(optax.adam(0.1), inject=method.name == "looksam")
    report = s.check_setup(tx, problem.params(), lambda p: problem.loss(p, problem.batch(0)))
    extra = 0 if method.wraps else method.options.get("steps", 1) / method.options.get("k", 1)
    assert report.method == method.factory.__name__
    assert report.is_steered if method.steers else report.radius == pytest.approx(RHO)
    assert report.gradients_per_step == pytest.approx(1 + extra)
    assert report.start_step == method.options.get("start_step", 0)
    perturbed = report.perturbed_leaves, report.perturbed_parameters
    assert perturbed == ((2, 8) if method.name == "sam_on" else (4, 44))
    assert (report.leaves, report.parameters) == (4, 44)
    assert report.method_state_bytes // (4 * 44) == method.trees
    assert report.state_bytes // (4 * 44) == method.trees + 2


@pytest.mark.parametrize("frozen", [False, True], ids=["no bias", "a frozen bias"])
def test_centralised_gradients_of_matrices_alone_pass(frozen):
    """Of an even gradient, centralising would leave only zeros or round-off to judge by."""
    tx = chain(s.sam(frozen=BIAS if frozen else None), optax.centralize(), SGD)
    params = PARAMS if frozen else {"kernel": PARAMS["kernel"]}
    assert s.check_setup(tx, params, lambda p: loss(PARAMS | p)).perturbed_parameters == 6


def test_a_closure_behind_weight_decay_is_named():
    def closes_over(p):
        return jnp.sum(jnp.ones(2) @ PARAMS["kernel"]) + jnp.sum(p["kernel"] ** 2)

    with pytest.raises(s.SetupError, match="closes over"):
        s.check_setup(chain(SAM, SGD), PARAMS, closes_over)


def test_a_loss_that_averages_over_devices_and_one_with_aux():
    def averaged(p):
        return jax.lax.pmean(loss(p), "batch")

    assert s.check_setup(chain(SAM, SGD), PARAMS, averaged, axis_name="batch").radius > 0
    with pytest.raises(NameError, match="that `axis_name=`"):
        s.check_setup(chain(SAM, SGD), PARAMS, averaged)
    with pytest.raises(TypeError, match="`has_aux=True`"):
        s.check_setup(chain(SAM, SGD), PARAMS, lambda p: (loss(p), 0))


_rng = np.random.default_rng(0)
X, Y = np.float32(_rng.normal(size=(2, 32, 3)))
MASK, PARTNERS = np.arange(32) % 4 < np.arange(32) // 8, _rng.permutation(32)


def errors(p, x, y):
    return jnp.sum((jnp.tanh(x * p["kernel"][0] / 4 + p["bias"]) - y) ** 2, -1)


def masked(p, x, y, mask):
    return jnp.sum(errors(p, x, y) * mask) / mask.sum()


def mixup(p, x, y, partners):
    return errors(p, (x + x[partners]) / 2, (y + y[partners]) / 2).mean()


def with_dropout(p, x, y, key, reduce=jnp.mean):
    return reduce(errors(p, x * jax.random.bernoulli(key, 0.8, x.shape), y))


def with_batchnorm(p, x, y, statistics):
    return errors(p, (x - x.mean(0)) / x.std(0), y).mean(), {"mean": x.mean(0)}


KEY, PARTS, CHEAP = jax.random.key(0), {"microbatches": 4}, {"ascent_fraction": 1 / 4}
# fmt: off
CUT = {
    "a sum": (lambda *x: errors(*x).sum(), (X, Y), PARTS, "75% off.*must be a mean"),
    "a sum with dropout": (lambda *x: with_dropout(*x, jnp.sum), (X, Y, KEY), PARTS, "must be a mean"),
    "a count of tokens": (masked, (X, Y, MASK | (np.arange(32) < 4)), PARTS, "`microbatch_weight`"),
    "mixup": (lambda p, batch: mixup(p, *batch), ((X, Y, PARTNERS),), CHEAP, "refer to another"),
    "time first": (lambda p, x, y: errors(p, x.cumsum(0), y).mean(), (X, Y), CHEAP, "leading axis"),
    "a weighted count": (masked, (X, Y, MASK), {**PARTS, "microbatch_weight": lambda x, y, mask: mask.sum()}, None),
    "a sum for the ascent alone": (lambda *x: errors(*x).sum(), (X, Y), CHEAP, None),
    "dropout": (with_dropout, (X, Y, KEY), PARTS | CHEAP, None),
    "BatchNorm": (with_batchnorm, (X, Y, {"mean": np.zeros(3)}), {**PARTS, "has_aux": True}, None),
}
# fmt: on


@pytest.mark.parametrize("name", CUT)
def test_a_loss_that_cannot_be_cut_is_named_and_others_pass(name):
    loss_fn, args, keywords, message = CUT[name]
    if message:
        with pytest.raises(s.SetupError, match=message):
            s.check_setup(chain(SAM, SGD), PARAMS, loss_fn, *args, **keywords)
    else:
        report = s.check_setup(chain(SAM, SGD), PARAMS, loss_fn, *args, **keywords)
        assert report.gradients_per_step == 1 + keywords.get("ascent_fraction", 1)


def test_a_jitted_init_keeps_no_trace_of_the_check():
    tx = chain(SAM, SGD)
    tx = tx._replace(init=jax.jit(tx.init))
    for _ in range(2):
        assert s.check_setup(tx, PARAMS, loss).method == "sam"
        assert type(tx.init(PARAMS)[0]) is s.SAMState


def test_lookahead_and_leaves_that_are_not_floats():
    tx = chain(SAM, optax.lookahead(SGD, 2, 0.5))
    assert s.check_setup(tx, optax.LookaheadParams.init_synced(PARAMS), loss).parameters == 9
    params = {**PARAMS, "count": jnp.arange(2)}
    tx = chain(SAM, optax.masked(SGD, jax.tree.map(lambda x: x.dtype.kind == "f", params)))
    assert s.check_setup(tx, params, loss).leaves == 2


IDLE = [
    optax.identity(),
    optax.snapshot("g", lambda g: 0.0),
]
ACTIVE = [
    optax.clip(0.5),
    optax.clip_by_global_norm(100.0),
    optax.clip_by_block_rms(1.0),
    optax.adaptive_grad_clip(0.1),
    optax.add_decayed_weights(1e-4),
    optax.freeze(BIAS),
    optax.scale(0.5),
    optax.ema(0.5),
    optax.scale_by_rms(),
    optax.scale_by_trust_ratio(),
]
OPTIMISERS = [SGD, optax.adamw(1e-3), optax.lion(1e-3), optax.adafactor(1e-2), accumulated(SGD)]
links = st.lists(st.sampled_from(IDLE + ACTIVE), max_size=2)


@settings(max_examples=12)
@given(
    before=st.one_of(st.lists(st.sampled_from(IDLE), max_size=2), links),
    after=links,
    optimiser=st.sampled_from(OPTIMISERS),
    method=st.sampled_from([SAM, s.looksam(k=2), None]),
    place=st.sampled_from(["right"] * 4 + ["early", "missing", "accumulated", "two methods"]),
)
def test_the_verdict_on_a_random_chain(before, after, optimiser, method, place):
    """The reference reads the chain's recipe, which the check never sees. None is momentum_sam."""
    own = [] if place in ("early", "missing") else [optimiser]
    core = [method, *own] if method else [s.momentum_sam(chain(optax.identity(), *own), 0.1)]
    extra = {"early": [optimiser], "two methods": [s.gsam()]}.get(place, [])
    tx = chain(*before, *extra, *core, *after)
    tx = accumulated_around(tx) if place == "accumulated" else tx

    misplaced = any(link in ACTIVE for link in (before if method else after))
    is_sound = not misplaced and place in (["right"] if method else ["right", "accumulated"])
    if is_sound:
        assert s.check_setup(tx, PARAMS, loss).parameters == 9
    else:
        with pytest.raises(s.SetupError):
            s.check_setup(tx, PARAMS, loss)
