"""`sam_optax.linen.TrainState` on a model with BatchNorm and dropout."""

import functools
import subprocess
import sys
from typing import Any

import chex
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import serialization
from flax.linen.fp8_ops import OVERWRITE_WITH_GRADIENT
from flax.training import train_state
from jax.sharding import Mesh
from jax.sharding import PartitionSpec as P

import sam_optax
from sam_optax.linen import TrainState
from tests import problem, reference, stateful_problem
from tests.family import BY_NAME, RHO, assert_follows, each, every_method
from tests.stateful_problem import DROPOUT, EPSILON, MOMENTUM

SAM, LOOKSAM = BY_NAME["sam"], BY_NAME["looksam"]


class Model(nn.Module):
    @nn.compact
    def __call__(self, x):
        x = jnp.tanh(nn.Dense(4, name="dense")(x))
        x = nn.BatchNorm(False, momentum=MOMENTUM, epsilon=EPSILON, name="norm")(x)
        return nn.Dropout(DROPOUT, deterministic=False)(x)


class State(TrainState):
    batch_stats: Any


class FlaxState(train_state.TrainState):
    batch_stats: Any


def create(tx, cls=State):
    stats = {"norm": {"mean": jnp.zeros(4), "var": jnp.ones(4)}}
    state = cls.create(apply_fn=Model().apply, params=problem.params(), tx=tx, batch_stats=stats)
    return state.replace(step=jnp.int32(0))


def step(state, batch, refresh=None, by="grad_fn"):
    key = jax.random.fold_in(jax.random.key(0), state.step)

    def loss_fn(params):
        variables = {"params": params, "batch_stats": state.batch_stats}
        output, new = state.apply_fn(variables, batch[0], rngs=key, mutable="batch_stats")
        return stateful_problem.loss(output, batch[1]), (output, new["batch_stats"])

    (loss, (output, stats)), grads = jax.value_and_grad(loss_fn, has_aux=True)(state.params)
    keywords = {
        "grad_fn": {"grad_fn": jax.grad(lambda p: loss_fn(p)[0]), "refresh": refresh},
        "value_fn": {"value_fn": lambda p: loss_fn(p)[0], "refresh": refresh},
        None: {},
    }
    return state.apply_gradients(grads=grads, batch_stats=stats, **keywords[by]), (loss, output)


def record(log, method, state, loss, output):
    log.add(
        params=state.params,
        weights=method.weights(state.opt_state, state.params),
        loss=loss,
        output=output,
        running_mean=state.batch_stats["norm"]["mean"],
    )


def run(method, take_step):
    state, log = create(method.optimizer()), stateful_problem.Log()
    for t in range(problem.STEPS):
        state, results = take_step(state, t)
        record(log, method, state, *results)
    log.assert_follows(method)
    return state


@every_method
def test_every_method_follows_its_reference_in_one_compilation(method):
    chex.clear_trace_counter()
    jitted = jax.jit(chex.assert_max_traces(step, n=1), donate_argnums=0)
    state = run(method, lambda state, t: jitted(state, problem.batch(t)))
    assert type(state) is State
    assert state.step == problem.STEPS


def test_static_refresh_and_value_fn():
    jitted = jax.jit(step, static_argnames=("refresh", "by"))
    # The method's own period would be wrong, so `refresh` must be what decides.
    state, log = create(LOOKSAM.optimizer(k=100)), stateful_problem.Log()
    for t in range(problem.STEPS):
        state, results = jitted(state, problem.batch(t), refresh=t % 3 == 0, by="value_fn")
        record(log, LOOKSAM, state, *results)
    log.assert_follows(LOOKSAM)
    for refresh in (None, False, True):
        program = jitted.trace(state, problem.batch(0), refresh=refresh, by="value_fn").jaxpr
        assert any(e.primitive.name == "cond" for e in program.eqns) == (refresh is None)


def scan(state, by="grad_fn"):
    def body(state, batch):
        state, results = step(state, batch, by=by)
        return state, (state, *results)

    return jax.lax.scan(body, state, (problem.XS, problem.YS))[1]


def test_scan_over_steps():
    history, log = scan(create(LOOKSAM.optimizer())), stateful_problem.Log()
    for t in range(problem.STEPS):
        record(log, LOOKSAM, *jax.tree.map(lambda x, t=t: np.asarray(x)[t], history))
    log.assert_follows(LOOKSAM)


@functools.cache
def flax_history():
    return scan(create(problem.base_optimizer(), FlaxState), by=None)


@each([SAM, LOOKSAM])
@pytest.mark.thorough
def test_zero_radius_is_the_plain_flax_loop(method):
    ours, flax = (
        (state.step, state.params, state.batch_stats, *results)
        for state, *results in (scan(create(method.optimizer(rho=0.0))), flax_history())
    )
    chex.assert_trees_all_close(ours, flax, rtol=1e-5, atol=1e-5)


def train(tx, params=None, grad_fn=problem.grad_fn):
    """The state after each step on `problem`, which has no BatchNorm or dropout."""

    @jax.jit
    def step(state, batch):
        return state.apply_gradients(grads=grad_fn(batch)(state.params), grad_fn=grad_fn(batch))

    states = [TrainState.create(apply_fn=None, params=params or problem.params(), tx=tx)]
    for t in range(problem.STEPS):
        states.append(step(states[-1], problem.batch(t)))
    return states[1:]


def test_frozen_parameters_stay_put_and_out_of_the_radius():
    frozen = {"dense": {"bias": False, "kernel": True}, "norm": {"bias": False, "scale": False}}
    trained = jax.tree.map(lambda flag: not flag, frozen)
    tx = optax.chain(sam_optax.sam(RHO, mask=trained), optax.sgd(0.1), optax.freeze(frozen))
    free = 1 - problem.indicator(problem.KERNEL)
    sam = reference.sam(RHO, mask=free)
    expected = reference.train(
        lambda w, fns: free * sam(w, fns),
        problem.W0,
        problem.numpy_grad_fns(),
        momentum=0,
        weight_decay=0,
    )
    path = np.array([problem.flat(state.params) for state in train(tx)])
    assert_follows(path, expected)
    np.testing.assert_array_equal(path[-1, problem.KERNEL], problem.W0[problem.KERNEL])


def test_a_layer_used_twice_is_perturbed_once():
    class Twice(nn.Module):
        @nn.compact
        def __call__(self, x):
            dense = nn.Dense(8, use_bias=False, name="dense")
            return dense(dense(x))

    def numpy_gradient(w, x):
        w = w.reshape(8, 8)
        error = 2 * (x @ w @ w - x) / x.size
        return ((x @ w).T @ error + x.T @ error @ w.T).ravel()

    def grad_fn(batch):
        return jax.grad(lambda p: jnp.mean((Twice().apply(p, batch[0]) - batch[0]) ** 2))

    w0 = 0.3 * problem.XS[0]
    params = {"params": {"dense": {"kernel": jnp.asarray(w0)}}}
    path = [problem.flat(state.params) for state in train(SAM.optimizer(), params, grad_fn)]
    grad_fns = [[functools.partial(numpy_gradient, x=x)] for x in problem.XS]
    expected = reference.train(reference.sam(RHO), w0.ravel(), grad_fns)
    np.testing.assert_allclose(path, expected, atol=2e-5)


@pytest.mark.parametrize("by", ["grad_fn", "value_fn"])
def test_fp8_scales_are_overwritten_from_the_first_pass(by):
    def loss(variables):
        scale = variables[OVERWRITE_WITH_GRADIENT]["scale"]
        return scale * variables["params"]["w"] ** 2

    variables = {"params": {"w": jnp.array(1.0)}, OVERWRITE_WITH_GRADIENT: {"scale": 2.0}}
    tx = optax.chain(sam_optax.sam(0.5), optax.sgd(1.0))
    state = TrainState.create(apply_fn=None, params=variables, tx=tx)
    function = {"grad_fn": jax.grad(loss), "value_fn": loss}[by]
    state = jax.jit(lambda s: s.apply_gradients(grads=jax.grad(loss)(s.params), **{by: function}))(
        state
    )
    assert state.params == {"params": {"w": 1 - 2 * 2 * 1.5}, OVERWRITE_WITH_GRADIENT: {"scale": 1}}


@pytest.mark.devices
def test_m_sharpness_under_shard_map():
    @jax.jit
    @jax.shard_map(mesh=Mesh(jax.devices()[:4], "batch"), in_specs=(P(), P("batch")), out_specs=P())
    def step(state, batch):
        grads = problem.grad_fn(batch)(sam_optax.local_params(state.params, "batch"))
        return state.apply_gradients(grads=grads, grad_fn=problem.grad_fn(batch))

    tx, path = LOOKSAM.optimizer(axis_name="batch"), []
    state = TrainState.create(apply_fn=None, params=problem.params(), tx=tx)
    for t in range(problem.STEPS):
        state = jax.device_get(step(state, problem.batch(t)))
        path.append(problem.flat(state.params))
    assert_follows(path, LOOKSAM.expected(shards=4), shards=4)


def test_normalization_mask_finds_every_kind_of_layer_whatever_its_name():
    class Zoo(nn.Module):
        @nn.compact
        def __call__(self, tokens):
            x = nn.Conv(4, 3, name="norm_is_only_my_name")(nn.Embed(5, 4)(tokens))
            x = x + self.param("position", nn.initializers.zeros, (4,))
            x = nn.BatchNorm(False, name="yes_0")(x)
            x = nn.LayerNorm(use_bias=False, name="yes_1")(x)
            x = nn.GroupNorm(2, name="yes_2")(nn.RMSNorm(name="yes_3")(x))
            x = nn.LayerNorm(use_scale=False, name="yes_norm")(nn.InstanceNorm(name="yes_4")(x))
            return nn.Dense(2)(nn.MultiHeadAttention(2, normalize_qk=True)(x))

    params = jax.eval_shape(Zoo().init, jax.random.key(0), jnp.zeros((2, 3), int))["params"]
    flags = jax.tree.leaves_with_path(sam_optax.normalization_mask(params))
    for path, flag in flags:
        name = jax.tree_util.keystr(path)
        assert flag == ("yes" in name or "_ln" in name), name
    assert sum(flag for _, flag in flags) == 11


def test_normalization_mask_refuses_a_model_without_such_layers():
    params = jax.eval_shape(nn.Dense(2).init, jax.random.key(0), jnp.zeros(3))["params"]
    with pytest.raises(ValueError, match="no normalisation layer"):
        sam_optax.normalization_mask(params)


def test_saved_state_continues_bit_for_bit():
    jitted = jax.jit(step)
    state = fresh = create(LOOKSAM.optimizer())
    for t in range(4):
        restored = serialization.from_bytes(fresh, serialization.to_bytes(state))
        state, _ = jitted(state, problem.batch(t))
        chex.assert_trees_all_equal(jitted(restored, problem.batch(t))[0], state)


@pytest.mark.parametrize("as_argument", [True, False], ids=["argument", "closure"])
def test_statistics_keep_their_shape_under_microbatches(as_argument):
    @jax.jit
    @chex.assert_max_traces(n=1)
    def step(state, x, y):
        def loss_fn(params, x, y, stats=state.batch_stats):
            variables = {"params": params, "batch_stats": stats}
            output, new = state.apply_fn(
                variables, x, rngs=jax.random.key(0), mutable="batch_stats"
            )
            return stateful_problem.loss(output, y), new

        args = (x, y, state.batch_stats) if as_argument else (x, y)
        state, (_, new) = state.take_step(loss_fn, *args, has_aux=True, microbatches=2)
        return state.replace(**new)

    chex.clear_trace_counter()
    # As many examples as BatchNorm has features.
    state = step(create(SAM.optimizer()), *(x[:4] for x in problem.batch(0)))
    hidden, _, _ = stateful_problem.forward(problem.W0, 0, 1, slice(4))
    np.testing.assert_allclose(
        state.batch_stats["norm"]["mean"], (1 - MOMENTUM) * hidden.mean(0), atol=1e-6
    )
    step(state, *(x[:4] for x in problem.batch(1)))


@pytest.mark.parametrize("fraction", [None, 1 / 2])
def test_take_step_runs_a_subclass_s_apply_gradients(fraction):
    class Averaging(TrainState):
        average: Any
        seen: Any

        def apply_gradients(self, *, grads, rate, **kwargs):
            new = super().apply_gradients(grads=grads, seen=grads, **kwargs)
            return new.replace(average=optax.incremental_update(new.params, self.average, rate))

    tx, w = SAM.optimizer(), problem.params()
    state = Averaging.create(apply_fn=None, params=w, tx=tx, average=w, seen=w)
    new, _ = jax.jit(
        lambda s: s.take_step(problem.loss, problem.batch(0), ascent_fraction=fraction, rate=0.5)
    )(state)
    grad_fns = (problem.numpy_cheap_grad_fns if fraction else problem.numpy_grad_fns)(steps=1)
    (expected,) = reference.train(reference.sam(RHO), problem.W0, grad_fns)
    assert_follows([problem.flat(new.params)], expected[None])
    np.testing.assert_allclose(problem.flat(new.average), (problem.W0 + expected) / 2, atol=1e-6)
    np.testing.assert_allclose(problem.flat(new.seen), grad_fns[0][0](problem.W0), atol=1e-5)
    assert (new.step, new.tx) == (1, tx)


def test_an_optimiser_without_sam_warns_and_is_the_plain_loop():
    with pytest.warns(UserWarning, match="no SAM method") as caught:
        states = train(problem.base_optimizer())
    assert caught[0].filename == __file__
    plain = reference.train(reference.plain(), problem.W0, problem.numpy_grad_fns())
    np.testing.assert_allclose(problem.flat(states[-1].params), plain[-1], atol=2e-5)


@pytest.mark.filterwarnings("error")
def test_without_the_new_keywords_it_is_flax_s_train_state():
    state, other = create(optax.identity()), optax.scale(2.0)
    new = state.apply_gradients(grads=state.params, tx=other, batch_stats=None)
    chex.assert_trees_all_equal(new.params, jax.tree.map(lambda w: 2 * w, state.params))
    assert (new.tx, new.batch_stats) == (other, None)
    with pytest.raises(TypeError, match="grads_fn"):
        state.apply_gradients(grads=state.params, grads_fn=None)


@pytest.mark.parametrize("cls", [State, FlaxState])
def test_a_missing_grad_fn_names_the_adapter(cls):
    state = create(SAM.optimizer(), cls)
    with pytest.raises(ValueError, match=r"grad_fn.*sam_optax\.linen\.TrainState"):
        state.apply_gradients(grads=state.params)


def test_flax_is_imported_late_and_its_absence_says_what_to_install():
    script = """
import sys, sam_optax
assert "flax" not in sys.modules
sys.modules["flax"] = None
for name in ("linen", "nnx"):
    try:
        getattr(sam_optax, name)
    except ImportError as error:
        print(error)
"""
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert result.stdout.count('pip install ".[flax]"') == 2, result.stderr
