"""Loops shaped like Flax's ImageNet example, with SAM added as docs/guides/data-parallel.md says.

Each runs on four devices with BatchNorm and a loss scale. A slip must be harmless or told.
"""

from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from flax.training import train_state
from flax.training.dynamic_scale import DynamicScale
from jax.sharding import PartitionSpec as P

import sam_optax
from tests import problem, reference, stateful_problem
from tests.family import BY_NAME, RHO
from tests.frame.devices.layouts import SHARDS, common_value, make_mesh, stacked
from tests.stateful_problem import DROPOUT, EPSILON

pytestmark = pytest.mark.devices
LOOKSAM, SCALE = BY_NAME["looksam"], 1024.0
SetupError = sam_optax.SetupError


def assert_is_looksam(params, each_shard_climbs):
    def grad_fns(t):
        rows = [slice(2 * i, 2 * i + 2) for i in range(SHARDS)]
        local = [stateful_problem.numpy_grad_fn(t, 1 - DROPOUT, part) for part in rows]
        return local if each_shard_climbs else [lambda w: np.mean([f(w) for f in local], axis=0)]

    expected, plain = (
        reference.train(step, problem.W0, list(map(grad_fns, range(problem.STEPS))))[-1]
        for step in (LOOKSAM.reference(RHO), reference.plain())
    )
    np.testing.assert_allclose(problem.flat(params), expected, atol=5e-5)
    assert abs(expected - plain).max() > 1e-2


class Model(nn.Module):
    @nn.compact
    def __call__(self, x):
        x = jnp.tanh(nn.Dense(4, name="dense")(x))
        return nn.BatchNorm(False, epsilon=EPSILON, name="norm")(x)


class State(sam_optax.linen.TrainState):
    batch_stats: Any
    dynamic_scale: DynamicScale


class FlaxState(train_state.TrainState):
    batch_stats: Any
    dynamic_scale: DynamicScale


def linen_loop(mapping, own_epsilon=False, slip=None):
    def train_step(state, batch):
        def loss_fn(params):
            params = state.params if slip == "closure" else params
            variables = {"params": params, "batch_stats": state.batch_stats}
            output, new = state.apply_fn(variables, batch[0], mutable="batch_stats")
            return stateful_problem.loss(output, batch[1]), new["batch_stats"]

        def gradient(params, averaged=not own_epsilon, local=slip != "no local_params"):
            axis = "data" if averaged else None
            scaled = state.dynamic_scale.value_and_grad(loss_fn, has_aux=True, axis_name=axis)
            return scaled(sam_optax.local_params(params, "data") if local else params)

        first = gradient(state.params, not own_epsilon or slip == "pmean kept")
        grad_fn = {
            "local grad_fn": lambda p: gradient(p, False, False).grad,
            "local grad_fn at local_params": lambda p: gradient(p, False).grad,
            "whole result": gradient,
            "no grad_fn": None,
        }.get(slip, lambda p: gradient(p).grad)
        new = state.apply_gradients(
            grads=first.grad, grad_fn=grad_fn, batch_stats=jax.lax.pmean(first.aux[1], "data")
        )
        finite = optax.tree.get(new.opt_state, "last_finite", default=True)
        halved = jnp.where(finite, 1, 0.5) * state.dynamic_scale.scale
        return new.replace(dynamic_scale=state.dynamic_scale.replace(scale=halved))

    base = problem.base_optimizer()
    axis_name = {"no axis_name": None, "wrong axis_name": "batch", "needless axis_name": "data"}
    tx = LOOKSAM.optimizer(
        base if slip == "no apply_if_finite" else optax.apply_if_finite(base, 10),
        axis_name=axis_name.get(slip, "data" if own_epsilon else None),
    )
    state = (FlaxState if slip == "Flax's TrainState" else State).create(
        apply_fn=Model().apply,
        params=problem.params(),
        tx=optax.chain(optax.clip_by_global_norm(1.0), tx) if slip == "clip first" else tx,
        batch_stats={"norm": {"mean": jnp.zeros(4), "var": jnp.ones(4)}},
        dynamic_scale=DynamicScale(scale=SCALE),
    )
    if mapping == "pmap":
        step = jax.pmap(train_step, "data")
        state = jax.tree.map(lambda x: jnp.stack([jnp.asarray(x)] * SHARDS), state)
        for t in range(problem.STEPS):
            state = step(state, stacked(problem.batch(t)))
        return common_value(state.params)
    specs = {"in_specs": (P(), P("data")), "out_specs": P()}
    step = jax.jit(jax.shard_map(train_step, mesh=make_mesh(data=SHARDS), **specs))
    for t in range(problem.STEPS):
        state = jax.device_get(step(jax.tree.map(np.asarray, state), problem.batch(t)))
    return state.params


class NNXModel(nnx.Module):
    def __init__(self):
        self.dense = nnx.Linear(8, 4, rngs=nnx.Rngs(0))
        self.norm = nnx.BatchNorm(4, epsilon=EPSILON, rngs=nnx.Rngs(0))
        nnx.update(self, problem.params())

    def __call__(self, x):
        return self.norm(jnp.tanh(self.dense(x)))


def nnx_loop(mapping, own_epsilon=True, slip=None):
    def train_step(model, optimizer, batch):
        def loss_fn(given):
            used = nnx.clone(model) if slip == "closure" else given
            loss = SCALE * stateful_problem.loss(used(batch[0]), batch[1])
            return loss if own_epsilon or slip == "no pmean" else jax.lax.pmean(loss, "data")

        on_step = own_epsilon and slip not in ("no axis_name", "axis_name on the method alone")
        sam_optax.nnx.step(model, optimizer, loss_fn, axis_name="data" if on_step else None)
        nnx.update(model, jax.lax.pmean(nnx.state(model, nnx.BatchStat), "data"))

    on_method = own_epsilon and slip not in ("no axis_name", "axis_name on the step alone")
    links = [
        sam_optax.looksam(RHO, k=3, alpha=0.3, axis_name="data" if on_method else None),
        optax.scale(1 / SCALE),
    ]
    links = links[::-1] if slip == "unscale first" else links
    model = NNXModel()
    tx = optax.chain(*links, optax.apply_if_finite(problem.base_optimizer(), 10))
    optimizer = nnx.Optimizer(model, tx, wrt=nnx.Param)
    specs = {"in_specs": (P(), P(), P("data")), "out_specs": P()}
    step = nnx.jit(nnx.shard_map(train_step, mesh=make_mesh(data=SHARDS), **specs))
    for t in range(problem.STEPS):
        step(model, optimizer, problem.batch(t))
    return nnx.state(model, nnx.Param)


def run(mapping, *args):
    return (nnx_loop if mapping == "nnx" else linen_loop)(mapping, *args)


@pytest.mark.parametrize("own_epsilon", [False, True], ids=["whole batch", "m-sharpness"])
@pytest.mark.parametrize("mapping", ["pmap", "shard_map", "nnx"])
def test_the_guide_s_loop_matches_float64(mapping, own_epsilon):
    assert_is_looksam(run(mapping, own_epsilon), own_epsilon)


@pytest.mark.parametrize(
    ("own_epsilon", "slip"), [(True, "pmean kept"), (False, "needless axis_name")]
)
def test_an_average_too_many_under_pmap_is_sam_on_the_whole_batch(own_epsilon, slip):
    assert_is_looksam(run("pmap", own_epsilon, slip), each_shard_climbs=False)


# fmt: off
TOLD = [
    ("pmap shard_map", False, "local grad_fn", SetupError, "axis_name='data'"),
    ("pmap shard_map", False, "local grad_fn at local_params", SetupError, "drift apart"),
    ("pmap", True, "no axis_name", SetupError, "drift apart"),
    ("shard_map", True, "no axis_name", ValueError, "axis_name='data'"),
    ("shard_map", True, "pmean kept", ValueError, "already summed"),
    ("shard_map", True, "no local_params", ValueError, "local_params"),
    ("shard_map", False, "no local_params", SetupError, "n times too large"),
    ("shard_map", False, "needless axis_name", ValueError, "already summed"),
    ("pmap shard_map", True, "wrong axis_name", ValueError, "no enclosing"),
    ("pmap shard_map nnx", False, "closure", SetupError, "not SAM"),
    ("pmap shard_map", False, "whole result", ValueError, "shaped like"),
    ("pmap shard_map", False, "no grad_fn", ValueError, "needs a function"),
    ("pmap", False, "Flax's TrainState", ValueError, "sam_optax.linen.TrainState"),
    ("pmap shard_map", True, "clip first", SetupError, "clipped before"),
    ("pmap", False, "no apply_if_finite", SetupError, "overflow in the second"),
    ("nnx", True, "no axis_name", SetupError, "n times too large"),
    ("nnx", False, "no pmean", SetupError, "n times too large"),
    ("nnx", True, "axis_name on the method alone", ValueError, "already summed"),
    ("nnx", True, "axis_name on the step alone", ValueError, "to the method too"),
    ("nnx", True, "unscale first", SetupError, "changes the gradient before"),
]
# fmt: on


@pytest.mark.parametrize(
    ("mapping", "own_epsilon", "slip", "kind", "message"),
    [(mapping, *rest) for mappings, *rest in TOLD for mapping in mappings.split()],
)
def test_a_slip_is_told(mapping, own_epsilon, slip, kind, message):
    with pytest.raises(kind, match=message):
        run(mapping, own_epsilon, slip)


@pytest.mark.parametrize(
    ("mapping", "axis_name"),
    [
        (jax.vmap, None),
        (lambda f: jax.vmap(f, axis_name="data"), None),
        (jax.pmap, None),
        (lambda f: jax.pmap(f, "data"), ()),
    ],
    ids=["vmap", "named vmap", "pmap", "named pmap"],
)
def test_an_ensemble_sets_off_nothing(mapping, axis_name):
    tx, params = sam_optax.sam(RHO, axis_name=axis_name), problem.params()

    def update(batch):
        grad_fn = problem.grad_fn(batch)
        return tx.update(grad_fn(params), tx.init(params), params, grad_fn=grad_fn)[0]

    members = mapping(update)((problem.XS[:2], problem.YS[:2]))
    expected = reference.sam(RHO)(problem.W0, problem.numpy_grad_fns()[1])
    np.testing.assert_allclose(
        problem.flat(jax.tree.map(lambda x: np.asarray(x)[1], members)), expected, atol=1e-5
    )
