"""A causal language model with a token mask, accumulation and four devices, in JAX and in NNX."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from jax.flatten_util import ravel_pytree
from jax.sharding import PartitionSpec as P

import sam_optax
from tests import problem, reference
from tests.family import RHO
from tests.frame.devices.layouts import make_mesh, place

pytestmark = pytest.mark.devices
VOCABULARY, WIDTH, LENGTH, EXAMPLES, SHARDS = 11, 8, 6, 64, 4
_rng = np.random.default_rng(0)
SHAPES = {"embed": (VOCABULARY, WIDTH), **dict.fromkeys("qkv", (WIDTH, WIDTH))}
PARAMS = {name: np.float32(_rng.normal(size=shape) / 3) for name, shape in SHAPES.items()}


def batch(t):
    """Sequences that count upwards. Every fourth is all padding, and so is the last shard."""
    rng = np.random.default_rng(t)
    tokens = (rng.integers(VOCABULARY, size=(EXAMPLES, 1)) + np.arange(LENGTH + 1)) % VOCABULARY
    lengths = rng.integers(1, LENGTH + 1, EXAMPLES)
    lengths[1::4] = lengths[48:] = 0
    return tokens[:, :-1], np.where(np.arange(LENGTH) < lengths[:, None], tokens[:, 1:], -1)


def loss_fn(params, x, y, dtype):
    p = optax.tree.cast(params, dtype)
    x = p["embed"][x]
    scores = jnp.einsum("btd,bsd->bts", x @ p["q"], x @ p["k"])
    x += jax.nn.softmax(scores, where=np.tri(LENGTH, dtype=bool)) @ x @ p["v"]
    logits = (x @ p["embed"].T).astype(params["embed"].dtype)
    losses = optax.softmax_cross_entropy_with_integer_labels(logits, jnp.maximum(y, 0))
    return jnp.sum(losses, where=y >= 0) / jnp.sum(y >= 0)


class Model(nnx.Module):
    def __init__(self):
        for name, w in PARAMS.items():
            setattr(self, name, nnx.Param(jnp.asarray(w)))

    def weights(self):
        return {name: getattr(self, name)[...] for name in PARAMS}


def train(library, tx, dtype, steps, axis_name=None, **keywords):
    """The weights and the optimiser's state at the end, and each step's loss."""
    keywords |= {"microbatches": 4, "microbatch_weight": lambda x, y: jnp.sum(y >= 0)}
    mesh, model = make_mesh(data=SHARDS), Model()
    graph, carry = nnx.split((model, nnx.Optimizer(model, tx, wrt=nnx.Param)))

    def in_jax(carry, batch):
        *carry, loss = sam_optax.step(
            tx, lambda *x: loss_fn(*x, dtype), *carry, *batch, axis_name=axis_name, **keywords
        )
        return tuple(carry), loss

    def in_nnx(carry, batch):
        nodes = nnx.merge(graph, carry)
        loss = sam_optax.nnx.step(
            *nodes,
            lambda m, x, y: loss_fn(m.weights(), x, y, dtype),
            *batch,
            axis_name=axis_name,
            **keywords,
        )
        return nnx.state(nodes), loss

    def step(carry, batch):
        carry, loss = {"jax": in_jax, "nnx": in_nnx}[library](carry, batch)
        return carry, jax.lax.pmean(loss, axis_name) if axis_name else loss

    if axis_name:
        step = jax.shard_map(step, mesh=mesh, in_specs=(P(), P("data")), out_specs=P())
    carry = place((PARAMS, tx.init(PARAMS)) if library == "jax" else carry, mesh, P())
    step, losses = jax.jit(step), []
    for t in range(steps):
        carry, loss = step(carry, place(batch(t), mesh, P("data")))
        losses.append(float(loss))
    if library == "nnx":
        model, optimizer = nnx.merge(graph, carry)
        carry = model.weights(), optimizer.opt_state
    return *carry, losses


def float64_run(rule, shards, steps):
    """Each shard's gradient is taken whole, and weighed by its share of the tokens."""
    w0, unravel = ravel_pytree(optax.tree.cast(jax.tree.map(jnp.asarray, PARAMS), jnp.float64))
    gradient = jax.jit(jax.grad(lambda w, part: loss_fn(unravel(w), *part, jnp.float64)))

    def grad_fn(t, rows):
        part = [x[rows] for x in batch(t)]
        share = shards * np.sum(part[1] >= 0) / np.sum(batch(t)[1] >= 0)
        return lambda w: share * np.asarray(gradient(w, part)) if share else 0 * w

    cuts = np.split(np.arange(EXAMPLES), shards)
    grad_fns = [[grad_fn(t, rows) for rows in cuts] for t in range(steps)]
    return reference.train(rule, np.asarray(w0), grad_fns)[-1]


everywhere = pytest.mark.parametrize(
    ("library", "axis_name"), [(x, y) for x in ("jax", "nnx") for y in (None, "data")]
)


@everywhere
def test_a_fixed_radius_in_float32_matches_float64(library, axis_name, request):
    tx = optax.chain(sam_optax.sam(RHO, axis_name=axis_name), problem.base_optimizer())
    params, _, losses = train(library, tx, jnp.float32, 4, axis_name)
    np.testing.assert_allclose(losses[0], loss_fn(PARAMS, *batch(0), jnp.float32), rtol=1e-5)
    request.getfixturevalue("x64")
    shards = SHARDS if axis_name else 1
    expected, plain = (float64_run(x, shards, 4) for x in (reference.sam(RHO), reference.plain()))
    np.testing.assert_allclose(problem.flat(params), expected, atol=2e-6)
    assert abs(expected - plain).max() > 2e-3


@everywhere
@pytest.mark.filterwarnings("ignore::sam_optax.NoMethodWarning")
def test_from_adamw_to_a_steered_radius_in_bfloat16(library, axis_name):
    base, _, base_losses = train(library, optax.adamw(0.02), jnp.bfloat16, 80, axis_name)
    method = sam_optax.sam(sam_optax.AutoRadius(0.15), axis_name=axis_name)
    tx = optax.chain(method, optax.adamw(0.02))
    params, state, losses = train(library, tx, jnp.bfloat16, 80, axis_name, ascent_fraction=1 / 16)

    assert max(losses[-1], base_losses[-1]) < base_losses[0] / 4
    found = sam_optax.metrics(state)
    assert found["angle"] > 0.02
    assert found["gradients_per_step"] == pytest.approx(1 + 2 / 16, abs=0.01)
    assert abs(problem.flat(params) - problem.flat(base)).max() > 0.01
