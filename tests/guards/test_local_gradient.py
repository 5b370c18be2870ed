"""Which gradient functions count as averaged over the devices."""

import jax
import jax.numpy as jnp
import optax
import pytest
from jax.sharding import PartitionSpec as P

import sam_optax
from tests.frame.devices.layouts import make_mesh

pytestmark = pytest.mark.devices


def scanned(w, x):
    return jnp.mean(jax.lax.scan(lambda h, layer: (jnp.tanh(h @ layer), None), x, w)[0])


def contrastive(w, x):
    features = jnp.tanh(x @ w[0])
    return jnp.mean(features @ jax.lax.all_gather(features, "data", tiled=True).T)


def mean(x):
    return jax.lax.pmean(x, "data")


def trace(mapping, gradient):
    tx, w, x = sam_optax.sam(), jnp.ones((3, 2, 2)), jnp.ones((4, 16, 2))

    def step(w, x):
        return tx.update(w, tx.init(w), w, grad_fn=lambda p: gradient(p, x))[0]

    if mapping == "pmap":
        return jax.eval_shape(jax.pmap(step, "data", in_axes=(None, 0)), w, x)
    specs = {"in_specs": (P(), P("data")), "out_specs": P(), "check_vma": mapping == "shard_map"}
    return jax.eval_shape(jax.shard_map(step, mesh=make_mesh(data=4), **specs), w, x.reshape(-1, 2))


@pytest.mark.parametrize("mapping", ["pmap", "shard_map", "unchecked shard_map"])
@pytest.mark.parametrize("loss", [scanned, contrastive, jax.checkpoint(scanned)])
def test_a_local_loss_is_told(mapping, loss):
    with pytest.raises(sam_optax.SetupError, match="axis_name='data'"):
        trace(mapping, jax.grad(loss))


def test_a_loss_that_is_averaged_only_for_the_log_is_told():
    gradient = jax.grad(lambda *x: (scanned(*x), mean(scanned(*x))), has_aux=True)
    with pytest.raises(sam_optax.SetupError, match="n times too large"):
        trace("shard_map", lambda *x: gradient(*x)[0])


def test_a_step_under_pmap_whose_loss_is_averaged_is_refused():
    tx, w = optax.chain(sam_optax.sam(), optax.sgd(0.1)), jnp.ones((3, 2, 2))

    def step(x):
        return sam_optax.step(tx, lambda *args: mean(scanned(*args)), w, tx.init(w), x)[0]

    with pytest.raises(sam_optax.SetupError, match="drift apart"):
        jax.eval_shape(jax.pmap(step, "data"), jnp.ones((4, 16, 2)))


RIGHT = {
    "the loss is averaged": (
        "shard_map",
        lambda w, x: jax.grad(lambda p, x: mean(scanned(p, x)))(w, x / 255.0),
    ),
    "the sum is divided": ("shard_map", lambda w, x: jax.grad(scanned)(w, x) / 4),
    "the sum is divided inside jit": ("shard_map", jax.jit(lambda *x: jax.grad(scanned)(*x) / 4)),
    "a vector is averaged": (
        "shard_map",
        jax.grad(lambda w, x: mean(jnp.tanh(x @ w[0])).mean()),
    ),
    "decay and a mask come after": (
        "pmap",
        lambda w, x: (mean(jax.grad(scanned)(w, x)) + 0.1 * w) * (x[0] > 0),
    ),
    "layer by layer": ("pmap", lambda w, x: jnp.stack([*map(mean, jax.grad(scanned)(w, x))])),
    "inside jit, then clipped": (
        "pmap",
        lambda w, x: (g := jax.jit(lambda: mean(jax.grad(scanned)(w, x)))()) / jnp.sum(g**2),
    ),
}


@pytest.mark.parametrize("name", RIGHT)
def test_other_ways_to_average_set_off_nothing(name):
    assert trace(*RIGHT[name]).shape[-3:] == (3, 2, 2)
