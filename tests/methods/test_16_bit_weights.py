"""Weights of 16 bits keep the perturbation on average, by every way in."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.sharding import PartitionSpec as P

import sam_optax
from sam_optax.frame._perturbation import moved_to

RHO, SIZE = 0.005, 500_000
_rng = np.random.default_rng(0)
W, G = _rng.normal(size=(2, SIZE)).astype(np.float32) * np.float32([[0.03], [1]])


def displace(w, step):
    return moved_to(w.astype(jnp.float32) + step, w)


def exact(x):
    return np.asarray(x, np.float64)


def points_of(way, w):
    """Where `way` takes the gradients of a loss whose slope is `G`."""
    points = []

    def loss(w):
        jax.debug.callback(lambda w: points.append(exact(w)), w)
        return w.astype(jnp.float32) @ G

    jax.block_until_ready(jax.jit(functools.partial(way, loss))(w))
    jax.effects_barrier()
    return points


def stepping(method):
    return lambda loss, w: sam_optax.step(method, loss, w, method.init(w))


def by_perturbation(loss, w):
    climb = sam_optax.perturbation(RHO)
    return loss(optax.apply_updates(w, climb.update(jax.grad(loss)(w), climb.init(w), w)[0]))


WAYS = {
    "sam": stepping(optax.chain(sam_optax.sam(RHO), optax.sgd(1.0))),
    "multistep_sam": stepping(optax.chain(sam_optax.multistep_sam(RHO, steps=2), optax.sgd(1.0))),
    "value_and_grad": lambda loss, w: sam_optax.value_and_grad(loss, RHO)(w),
    "sharpness_aware": lambda loss, w: jax.grad(sam_optax.sharpness_aware(loss, RHO))(w),
    "perturbation": by_perturbation,
}


@pytest.mark.parametrize("name", WAYS)
def test_each_way_in_climbs_as_far_as_it_should(name):
    w = jnp.asarray(W, jnp.bfloat16)
    rises = [(x - exact(w)) @ G / (RHO * np.linalg.norm(G)) for x in points_of(WAYS[name], w)]
    wanted = [0, 1, 1] if name == "multistep_sam" else [0, 1]
    assert sorted(rises) == pytest.approx(wanted, abs=0.03)
    to_the_nearest = (w + RHO * G / np.linalg.norm(G)).astype(w.dtype)
    assert (exact(to_the_nearest) - exact(w)) @ G < 0.4 * RHO * np.linalg.norm(G)


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])
@pytest.mark.parametrize("start", [1.0, -1.0, 0.3])  # The gap doubles at 1, where scales start.
@pytest.mark.parametrize("share", [0.05, -0.05, 0.7, -3.3])
def test_like_entries_go_to_their_two_neighbours_and_on_average_to_the_sum(dtype, start, share):
    w, gap = jnp.full((400, 250), start, dtype), float(jnp.finfo(dtype).eps)
    step = jnp.full(w.shape, share * gap, jnp.float32)
    moved = displace(w, step)
    assert moved.dtype == dtype
    lower, upper = np.unique(exact(moved))
    assert np.nextafter(dtype.dtype.type(lower), dtype.dtype.type(9)) == upper
    # A draw's deviation is at most half the gap, and this allows four of the mean's.
    assert abs((exact(moved) - exact(w)).mean() - share * gap) < 2 * gap / w.size**0.5


def test_one_weight_is_drawn_afresh_as_its_step_changes():
    w, steps = jnp.ones(200, jnp.bfloat16), jnp.geomspace(1e-4, 4e-3, 400)
    moves = exact(jax.vmap(lambda x: displace(w, jnp.full(w.shape, x)))(steps)) - 1
    ratios = moves.sum(0) / exact(steps).sum()
    assert ratios.std() < 0.15  # Fresh draws give 0.117, and one for good 1.5.


def test_a_perturbation_that_cannot_see_its_16_bit_weights_is_refused():
    climb, g = sam_optax.perturbation(RHO), jnp.ones(3, jnp.bfloat16)
    with pytest.raises(ValueError, match=r"update\(g, state, params\)"):
        climb.update(g, climb.init(g))


def test_what_is_not_moved_or_not_finite_stays_so():
    w = jnp.array([0.0, 0.1, -jnp.inf, jnp.nan, 1.0, 1.0], jnp.bfloat16)
    full_nan = np.uint32(0x7FFFFFFF).view(np.float32)  # A carry would turn this into a zero.
    moved = displace(w, np.array([0, 0, 0, 0, full_nan, np.inf], np.float32))
    np.testing.assert_array_equal(exact(moved), [*exact(w[:4]), np.nan, np.inf])


def test_the_rounding_repeats_itself_and_has_the_derivative_of_a_cast():
    w, step = jnp.asarray(W[:1000], jnp.bfloat16), 1e-5 * G[:1000]
    np.testing.assert_array_equal(exact(displace(w, step)), exact(jax.jit(displace)(w, step)))
    slopes = jax.grad(lambda *x: displace(*x).astype(jnp.float32).sum(), (0, 1))(w, step)
    np.testing.assert_array_equal(exact(slopes), 1)


@pytest.mark.devices
@pytest.mark.parametrize("kind", ["Auto", "Explicit"])
def test_devices_agree_and_do_not_communicate(kind):
    w, step = jnp.asarray(W[:4096], jnp.bfloat16).reshape(64, 64), 1e-4 * G[:4096].reshape(64, 64)
    wanted = exact(displace(w, step))
    with jax.set_mesh(jax.make_mesh((4,), ("data",), (getattr(jax.sharding.AxisType, kind),))):
        split = jax.device_put((w, step), P(None, "data"))
        program = jax.jit(displace).lower(*split).compile()
        assert not any(x in program.as_text() for x in ("all-gather", "all-to-all", "all-reduce"))
        np.testing.assert_array_equal(exact(program(*split)), wanted)
        copies = jax.device_put((np.stack([w] * 4), np.stack([step] * 4)), P("data"))
        each = jax.jit(jax.shard_map(displace, in_specs=P("data"), out_specs=P("data")))(*copies)
    np.testing.assert_array_equal(exact(each), np.stack([wanted] * 4))


def language_model(params, x, y, dtype=jnp.bfloat16):
    """That of docs/guides/training.md. A target of -1 is padding."""
    p = optax.tree.cast(params, dtype)
    h = p["embed"][x]
    h += jax.nn.softmax(h @ p["qk"] @ h.mT, where=np.tri(8, dtype=bool)) @ h
    logits = (h @ p["out"]).astype(jnp.promote_types(dtype, jnp.float32))
    return optax.softmax_cross_entropy_with_integer_labels(logits, y).mean(where=y >= 0)


@pytest.mark.parametrize("fraction", [None, "auto"])
def test_the_guide_s_language_model_keeps_sam_s_change_to_the_gradient(fraction, request):
    rho, runs, rng = 0.01, 256, np.random.default_rng(0)
    params = {name: rng.normal(size=(runs, 16, 16)) / 4 for name in ("embed", "qk", "out")}
    params = jax.tree.map(lambda w: jnp.asarray(w, jnp.bfloat16), params)
    # Of 16 rows, `"auto"` would climb on all. Of 32 it takes 8.
    first, length = rng.integers(1, 9, size=(2, runs, 32, 1))
    tokens = (first + np.arange(9)) % 16
    batch = tokens[..., :-1], np.where(np.arange(8) < length, tokens[..., 1:], -1)
    cuts = {"microbatches": 4, "microbatch_weight": lambda x, y: jnp.sum(y >= 0)}

    def handed_on(rho, w, x, y):
        """The gradient that the method gives its optimiser, which is kept as the momentum."""
        tx = optax.chain(sam_optax.sam(rho), optax.trace(0.0))
        _, state, _ = sam_optax.step(
            tx, language_model, w, tx.init(w), x, y, **cuts, ascent_fraction=fraction
        )
        return state[1].trace

    def flat(tree):
        return np.hstack([exact(x).reshape(runs, -1) for x in jax.tree.leaves(tree)])

    gradients = jax.jit(jax.vmap(handed_on, (None, 0, 0, 0)))
    found = flat(gradients(rho, params, *batch)) - flat(gradients(0.0, params, *batch))

    def change(w, *batch):
        gradient = jax.grad(lambda w, batch: language_model(w, *batch, jnp.float64))
        g = gradient(w, sam_optax.subbatch(batch, fraction or 1))
        top = optax.tree.add_scale(w, rho / optax.tree.norm(g), g)
        return optax.tree.sub(gradient(top, batch), gradient(w, batch))

    request.getfixturevalue("x64")
    wanted = flat(jax.jit(jax.vmap(change))(jax.tree.map(exact, params), *batch))
    # The runs are independent, so their scatter gives the standard error of this ratio of sums.
    kept, whole = (found * wanted).sum(axis=1), (wanted * wanted).sum(axis=1)
    share = kept.sum() / whole.sum()
    error = np.linalg.norm(kept - share * whole) / whole.sum()
    assert abs(share - 1) < 4 * error
    assert 4 * error < 0.05, "The sample is too small to show the loss of a twentieth."
