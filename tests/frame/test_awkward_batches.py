"""Where the plain optimiser trains on a batch, so does a steered radius."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.sharding import PartitionSpec as P

import sam_optax
from tests import problem
from tests.frame.devices import layouts

RNG = np.random.default_rng(0)
X, Y = RNG.normal(size=(256, 8)).astype(np.float32), RNG.normal(size=256).astype(np.float32)
W = {"in": RNG.normal(size=(8, 32)).astype(np.float32) / 3, "out": np.full(32, 0.1, np.float32)}
WIDE = sam_optax.AutoRadius(0.6)
AT_ONCE = sam_optax.AutoRadius(0.6, warmup_steps=0)


def errors(w, x, y, dtype=jnp.float32):
    w, x = optax.tree.cast((w, x), dtype)
    return ((jax.nn.relu(x @ w["in"]) @ w["out"]).astype(jnp.float32) - y) ** 2


def loss(w, batch):
    return errors(w, *batch).mean()


def padded_loss(w, batch):
    x, y, mask = batch
    return jnp.sum(mask * errors(w, x, y)) / jnp.sum(mask)


def radii(steps, loss=loss, rho=AT_ONCE, start=W, batch=(X, Y), **keywords):
    """The radius of each step, for a loss of `(w, batch, step)`."""
    tx = optax.chain(sam_optax.sam(rho), optax.sgd(0.0))

    def step(carry, t):
        w, state, _ = sam_optax.step(tx, loss, *carry, batch, t, **keywords)
        return (w, state), state[0].radius

    return np.asarray(jax.lax.scan(step, (start, tx.init(start)), jnp.arange(steps))[1])


@pytest.mark.parametrize(
    "method",
    [
        sam_optax.sam("auto"),
        sam_optax.sam(0.0, monitor=True),
        sam_optax.vasso(0.5, monitor=True),
        sam_optax.looksam(0.5, k=2, monitor=True),
    ],
)
def test_a_sub_batch_with_no_targets_gives_the_plain_step_and_is_counted(method):
    tx, full = optax.chain(method, optax.sgd(0.1)), np.ones(256, np.float32)
    step = jax.jit(lambda *args: sam_optax.step(tx, padded_loss, *args, ascent_fraction=1 / 16)[:2])
    w, state = W, tx.init(W)
    for _ in range(4):
        w, state = step(w, state, (X, Y, full))
    holed = X, Y, full * (np.arange(256) % 16 != problem.first_row(4, 16))
    new, after = step(w, state, holed)
    plain = optax.tree.add_scale(w, -0.1, jax.grad(padded_loss)(w, holed))
    np.testing.assert_allclose(new["in"], plain["in"], atol=1e-6)
    assert all(np.isfinite(x).all() for x in jax.tree.leaves(after))
    assert sam_optax.metrics(after)["angle"] == sam_optax.metrics(state)["angle"]
    counts = [sam_optax.metrics(x)["unperturbed_steps"] for x in (state, after)]
    assert counts[1] == counts[0] + 1


def test_a_sub_batch_of_one_example_is_told():
    with pytest.warns(sam_optax.SetupWarning, match="comes to 1 of its.*about 0.5"):
        sam_optax.subbatch(X[:16], 1 / 16)


@pytest.mark.devices
def test_a_share_that_the_devices_round_up_is_told_with_its_cost():
    mesh = layouts.make_mesh(data=4)
    batch = layouts.place(np.zeros((4, 8, 16)), mesh, P(None, "data"))
    with jax.set_mesh(mesh), pytest.warns(sam_optax.SetupWarning, match="costs 1 gradients"):
        jax.jit(lambda x: sam_optax.subbatch(x, 1 / 16))(batch)


def test_an_ascent_that_ignores_its_argument_is_told():
    tx = sam_optax.sam("auto")

    def update(w):
        whole, blind = jax.grad(lambda p: loss(p, (X, Y))), jax.grad(lambda _: loss(w, (X, Y)))
        return tx.update(None, tx.init(w), w, grad_fn=whole, ascent_grad_fn=blind)

    with pytest.raises(ValueError, match="`ascent_grad_fn`"):
        jax.jit(update)(W)


def test_a_second_gradient_that_is_not_finite_spoils_no_update_and_restarts_the_radius():
    def with_an_edge(w, batch, t):
        room = jnp.where(t < 60, 1e3, 1e-2) - optax.tree.norm(optax.tree.sub(w, W), squared=True)
        return loss(w, batch) + 1e-9 * jnp.sqrt(room)

    tx = sam_optax.sam(AT_ONCE)

    def update(state, t):
        whole, part = (
            jax.grad(lambda w, n=n: with_an_edge(w, (X[:n], Y[:n]), t)) for n in (256, 16)
        )
        u, state = tx.update(None, state, W, grad_fn=whole, ascent_grad_fn=part)
        return state, (state.radius, optax.tree.norm(u))

    radius, size = jax.lax.scan(update, tx.init(W), jnp.arange(70))[1]
    assert radius[60] > 0.1  # Beyond the edge.
    assert size[60] == radius[61] == 0
    assert (np.delete(size, 60) > 0).all()
    assert (radius[62:] > 0).all()


@pytest.mark.parametrize("fraction", [None, 1 / 16])
def test_bad_batches_are_shown_and_are_not_blamed_on_the_radius(fraction):
    tx, clean = optax.chain(sam_optax.sam(WIDE), optax.sgd(0.1)), np.zeros(300, bool)

    def step(state, is_bad):
        batch = X, Y * jnp.where(is_bad & (np.arange(256) == 1), jnp.nan, 1)
        w, state, value = sam_optax.step(tx, loss, W, state, batch, ascent_fraction=fraction)
        # Beside a cheap ascent the fault may be the radius's, so only the loss shows it.
        return state, (state[0].radius, jnp.isfinite(value if fraction else optax.tree.norm(w)))

    run = jax.jit(lambda is_bad: jax.lax.scan(step, tx.init(W), is_bad)[1])
    is_bad = np.arange(300) % 7 == 3
    (usual, _), (radius, is_finite) = run(clean), run(is_bad)
    np.testing.assert_array_equal(is_finite, ~is_bad)
    before_warm_up = radius / np.minimum(np.arange(1, 301) / 128, 1)
    np.testing.assert_allclose(before_warm_up[1:][is_bad[:-1]], before_warm_up[is_bad], rtol=1e-6)
    np.testing.assert_allclose(radius[-1], usual[-1], rtol=0.1)
    assert usual[-1] > 0.05


def test_a_fault_that_lasts_reaches_the_update_so_that_a_loss_scale_learns_of_it():
    tx = sam_optax.sam(AT_ONCE)

    def update(state, factor):
        whole, part = (jax.grad(lambda w, n=n: loss(w, (X[:n], Y[:n]))) for n in (256, 16))
        keywords = {"grad_fn": lambda w: optax.tree.scale(factor, whole(w)), "ascent_grad_fn": part}
        u, state = tx.update(None, state, W, **keywords)
        return state, jnp.isfinite(optax.tree.norm(u))

    is_finite = jax.lax.scan(update, tx.init(W), jnp.where(np.arange(14) < 10, 1, np.inf))[1]
    assert is_finite.tolist() == [True] * 12 + [False] * 2


def test_two_kinds_of_batch_in_turn_give_one_radius_whichever_comes_first():
    gentle = sam_optax.AutoRadius(0.1, warmup_steps=0)  # So that the limit does not decide.

    def settled(first):
        def in_turn(w, batch, t):
            return loss(w, (batch[0], batch[1] * jnp.where(t % 2 == first, 1, 5)))

        return np.log(radii(400, in_turn, gentle, ascent_fraction=1 / 16)[-136:]).mean()

    assert settled(0) == pytest.approx(settled(1), abs=0.05)
    assert settled(0) > np.log(0.05)


@pytest.mark.parametrize("fraction", [None, 1 / 16])
def test_a_loss_scale_that_changes_does_not_move_the_radius(fraction):
    def run(later):
        def scaled(w, batch, t):
            return loss(w, batch) * jnp.where(t < 40, 2.0**15, later)

        return radii(200, scaled, WIDE, ascent_fraction=fraction)

    assert run(2.0**15)[-1] > 0.05
    np.testing.assert_allclose(run(2.0**11), run(2.0**15), rtol=1e-4)


@pytest.mark.parametrize("fraction", [None, 1 / 4])
def test_round_off_in_bfloat16_does_not_hold_the_radius_back(fraction):
    rng = np.random.default_rng(0)
    x, y = rng.normal(size=(32, 16)), rng.normal(size=32)
    layers = np.float32(0.36 * rng.normal(size=(6, 16, 16)))  # Round-off grows with depth.

    def run(dtype):
        def rounded(w, rows, _):
            hidden = jnp.asarray(x, dtype)[rows]
            for kernel in w.astype(dtype):
                hidden = jax.nn.relu(hidden @ kernel)
            return jnp.mean((hidden.astype(jnp.float32).mean(axis=1) - jnp.asarray(y)[rows]) ** 2)

        return radii(130, rounded, WIDE, layers, np.arange(32), ascent_fraction=fraction)

    exact = run(jnp.float32)
    ratio = run(jnp.bfloat16)[1:] / exact[1:]
    assert exact[-1] > 0.1
    assert ratio[[7, 15, 31]].mean() > 0.6
    assert ratio[-1] == pytest.approx(1, abs=0.1)


@pytest.mark.parametrize("padding", ["a gradient of zero", "a sub-batch of 0/0"])
def test_shards_that_hold_only_padding_do_not_loosen_the_limit(padding):
    tx, w = sam_optax.sam(AT_ONCE, axis_name="data"), jnp.array([3.0, 4.0])

    def run(has_data):
        def step(state, _):
            whole = sam_optax.GradWithAux(lambda p: (has_data + 0 * p, jnp.linalg.norm(p - w)))
            part = has_data / has_data if padding == "a sub-batch of 0/0" else has_data
            _, state = tx.update(
                None, state, w, grad_fn=whole, ascent_grad_fn=lambda p: part + 0 * p
            )
            return state, (whole.aux / 5, sam_optax.metrics(state)["relative_radius"])

        return jax.lax.scan(step, tx.init(w), length=120)[1]

    moved, reported = jax.vmap(run, axis_name="data")(jnp.array([1.0, 0, 0, 0]))
    np.testing.assert_allclose([moved.max(), reported[0, -1]], 0.25, rtol=1e-5)


@pytest.mark.devices
@pytest.mark.parametrize("method", [sam_optax.sam, sam_optax.vasso, sam_optax.friendly_sam])
def test_replicas_that_average_all_but_the_ascent_keep_one_state(method):
    tx = method(AT_ONCE)

    def run(batch):
        def whole(w):
            return jax.lax.pmean(jax.grad(padded_loss)(w, batch), "data")

        def step(state, _):
            part = jax.grad(lambda w: padded_loss(w, sam_optax.subbatch(batch, 1 / 16)))
            return tx.update(None, state, W, grad_fn=whole, ascent_grad_fn=part)[1], None

        return jax.lax.scan(step, tx.init(W), length=60)[0]

    mask = (np.arange(256) >= 64) | (np.arange(256) % 16 != 0)
    states = jax.pmap(run, "data")(layouts.stacked((X, Y, mask)))
    assert layouts.common_value(states).radius > 0.05
