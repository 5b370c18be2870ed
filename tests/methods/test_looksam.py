"""What is particular to LookSAM: g_v, its reuse, and the decision to refresh."""

import functools

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import sam_optax
from tests import problem, reference
from tests.family import BY_NAME, RHO, assert_follows
from tests.frame.test_lowering import computed_branches
from tests.problem import flat, nested

LOOKSAM = BY_NAME["looksam"]
seeds = st.integers(0, 2**32 - 1)


def updates_of(tx, params, grad_fns):
    """`u` for each gradient function in turn, at fixed parameters, and the last state."""
    state, updates = tx.init(params), []
    for grad_fn in grad_fns:
        u, state = tx.update(grad_fn(params), state, params, grad_fn=grad_fn)
        updates.append(u)
    return updates, state


@jax.jit
def on_one_batch(params, rho):
    grad_fn = problem.grad_fn(problem.batch(0))
    (u,), state = updates_of(sam_optax.looksam(rho), params, [grad_fn])
    return grad_fn(params), u, state


@given(seed=seeds, rho=st.floats(0.05, 1))
def test_g_v_is_the_part_of_g_s_orthogonal_to_g(seed, rho):
    params = nested(np.random.default_rng(seed).normal(size=44))
    g, g_s, state = on_one_batch(params, rho)
    g, g_s, g_v = flat(g), flat(g_s), flat(state.g_v)
    norm = np.linalg.norm
    assert abs(g_v @ g) < 1e-6 * norm(g_s) * norm(g)
    np.testing.assert_allclose(g_v, reference.orthogonal(g_s, g), atol=1e-6 * norm(g_s))
    np.testing.assert_allclose(state.g_v_norm, norm(g_v), rtol=1e-6)
    np.testing.assert_allclose(state.angle, np.arccos(g @ g_s / norm(g) / norm(g_s)), rtol=1e-4)
    assert state.angle > 1e-3


@functools.partial(jax.jit, static_argnums=0)
def trained(factory, params, rho):
    tx = optax.chain(factory(rho), problem.base_optimizer())
    step = problem.make_step(tx)
    batches = (problem.XS, problem.YS)
    return jax.lax.scan(lambda c, b: (step(*c, b), None), (params, tx.init(params)), batches)[0][0]


every_step = functools.partial(sam_optax.looksam, k=1)


@given(seed=seeds, rho=st.floats(0, 0.5))
def test_looksam_with_k_1_is_sam(seed, rho):
    params = nested(np.random.default_rng(seed).normal(size=44))
    chex.assert_trees_all_close(
        trained(every_step, params, rho), trained(sam_optax.sam, params, rho), atol=1e-6
    )


@settings(max_examples=5)
@given(cuts=st.sets(st.integers(0, 44), max_size=4), p=st.sampled_from([1.5, 2.0]))
@pytest.mark.thorough
def test_the_split_into_leaves_does_not_matter(cuts, p):
    tx = LOOKSAM.optimizer(ascent=sam_optax.dual_norm_ascent(p))

    @jax.jit
    def step(parts, state, batch):
        def value_fn(parts):
            return problem.loss(nested(jnp.concatenate(parts)), batch)

        updates, state = tx.update(jax.grad(value_fn)(parts), state, parts, value_fn=value_fn)
        return optax.apply_updates(parts, updates), state

    path, _, _ = LOOKSAM.train(tx, np.split(problem.W0.astype(np.float32), sorted(cuts)), step)
    assert_follows(path, LOOKSAM.expected(ascent=reference.Ascent(p)))


class TestVariants(chex.TestCase):
    @chex.variants(with_jit=True, without_jit=True, with_device=True)
    def test_trajectory(self):
        tx = LOOKSAM.optimizer()
        path, _, _ = LOOKSAM.train(tx, step=self.variant(problem.make_step(tx)))
        assert_follows(path, LOOKSAM.expected())


@pytest.mark.parametrize("static", [True, False])
def test_refresh_follows_the_callers_rule(static):
    def rule(t):
        return t in (1, 2, 6)

    tx, clock = LOOKSAM.optimizer(), iter(range(problem.STEPS))
    chex.clear_trace_counter()
    counted = chex.assert_max_traces(problem.make_step(tx), n=2 if static else 1)
    step = jax.jit(counted, static_argnums=(3,) if static else ())
    path, _, state = LOOKSAM.train(tx, step=lambda *args: step(*args, rule(next(clock))))
    assert_follows(path, LOOKSAM.expected(refresh=rule))
    assert optax.tree.get(state, "num_second_grads") == 3


def test_static_refresh_leaves_no_branch_and_no_second_pass():
    tx, params = LOOKSAM.optimizer(), problem.params()
    step = jax.jit(problem.make_step(tx), static_argnums=3)

    def count(refresh):
        text = step.lower(params, tx.init(params), problem.batch(0), refresh).as_text()
        assert "callback" not in text
        return len(computed_branches(text)), text.count("stablehlo.tanh")

    assert [count(refresh) for refresh in (False, True, None)] == [(0, 1), (0, 2), (1, 2)]


@pytest.mark.parametrize("alpha", [0.0, optax.linear_schedule(0.1, 0.9, 7)])
def test_alpha(alpha):
    path, _, _ = LOOKSAM.train(LOOKSAM.optimizer(alpha=alpha))
    assert_follows(path, LOOKSAM.expected(alpha=alpha))


@pytest.mark.parametrize("rho", [0.1, 5.0])
def test_calibrated_alpha_is_capped_and_fades_over_a_long_period(rho):
    tx, params = sam_optax.looksam(rho, k=20, alpha=None), problem.params()
    grad_fn, numpy_grad_fns = problem.grad_fn(problem.batch(0)), problem.numpy_grad_fns()[0]
    update = jax.jit(lambda state: tx.update(grad_fn(params), state, params, grad_fn=grad_fn))
    expected, state = reference.looksam(rho, k=20, alpha=None), tx.init(params)
    for _ in range(22):
        u, state = update(state)
        np.testing.assert_allclose(flat(u), expected(problem.W0, numpy_grad_fns), atol=2e-5)
    assert state.age == 1


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16, jnp.float16])
@pytest.mark.parametrize("size", [3, 100_000])
def test_round_off_in_g_v_is_not_scaled_up(dtype, size):
    w = jnp.asarray(np.random.default_rng(0).normal(size=size), dtype)
    run = jax.jit(lambda w: updates_of(sam_optax.looksam(3.0), w, [lambda x: 0.3 * x] * 2))
    (_, u), state = run(w)
    assert state.g_v_norm == 0
    np.testing.assert_array_equal(u, jax.jit(lambda x: 0.3 * x)(w))


def test_rho_zero_reuses_nothing_even_if_the_passes_round_differently():
    tx, params, g = sam_optax.looksam(0.0), problem.params(), problem.params()
    _, state = tx.update(
        g, tx.init(params), params, grad_fn=lambda p: jax.tree.map(lambda x: x + 1e-3, p)
    )
    chex.assert_trees_all_equal(tx.update(g, state, params, refresh=False)[0], g)


def test_a_small_half_precision_leaf_does_not_switch_reuse_off():
    params = {"w": jnp.linspace(1, 2, 50), "half": jnp.full(1, 1e-3, jnp.bfloat16)}

    def grad_fn(p):
        return {"w": jnp.linspace(1, 9, 50) * p["w"], "half": p["half"]}

    _, state = updates_of(sam_optax.looksam(0.1), params, [grad_fn])
    assert state.angle < jnp.finfo(jnp.bfloat16).eps
    assert state.g_v_norm > 0


@pytest.mark.parametrize(
    ("dtype", "scales", "tolerance"),
    [
        (
            jnp.float32,
            [(1e-30, 1e-30), (1e25, 1e25), (1e25, 1e-30), (1e-30, 1e25), (1024, 2)],
            1e-5,
        ),
        (jnp.bfloat16, [(1e-30, 1e-30), (1e25, 1e25)], 0.05),
        (jnp.float16, [(300, 300), (300, 1e-2)], 0.01),
    ],
)
@pytest.mark.parametrize("alpha", [0.7, None])
def test_loss_scale_does_not_matter_even_if_it_changes(dtype, scales, tolerance, alpha):
    @jax.jit
    def reused(at_refresh, at_reuse):
        def scaled(factor):
            def grad_fn(p):
                grads = problem.grad_fn(problem.batch(0))(optax.tree.cast(p, jnp.float32))
                return jax.tree.map(lambda g: (factor * g).astype(dtype), grads)

            return grad_fn

        tx = sam_optax.looksam(0.5, alpha=alpha)
        return updates_of(tx, problem.params(dtype), [scaled(at_refresh), scaled(at_reuse)])[0][1]

    step = reference.looksam(0.5, alpha=alpha)
    _, expected = (step(problem.W0, problem.numpy_grad_fns()[0]) for _ in range(2))
    for at_refresh, at_reuse in scales:
        u = flat(reused(float(at_refresh), float(at_reuse))) / at_reuse
        np.testing.assert_allclose(u, expected, atol=tolerance)


def test_bfloat16_g_v_halves_the_state():
    path, params, state = LOOKSAM.train(LOOKSAM.optimizer(g_v_dtype=jnp.bfloat16))
    assert_follows(path, LOOKSAM.expected(), tolerance=1e-3)
    assert sum(x.nbytes for x in jax.tree.leaves(optax.tree.get(state, "g_v"))) == 44 * 2
    chex.assert_trees_all_equal_dtypes(params, problem.params())


def test_float16_g_v_saturates_rather_than_overflows():
    tx = sam_optax.looksam(0.5, g_v_dtype="float16")
    grad_fn = jax.grad(lambda p: 1e7 * problem.loss(p, problem.batch(0)))
    chex.assert_tree_all_finite(
        jax.jit(lambda p: updates_of(tx, p, [grad_fn] * 2))(problem.params())
    )


def test_vmap_over_radii():
    radii, paper = np.array([RHO, 0.5], np.float32), functools.partial(sam_optax.looksam, alpha=0.3)
    ensemble = jax.vmap(lambda rho: trained(paper, problem.params(), rho))(radii)
    for i, rho in enumerate(radii):
        member = flat(jax.tree.map(lambda x, i=i: x[i], ensemble))
        np.testing.assert_allclose(member, LOOKSAM.expected(rho=rho, k=5)[-1], atol=2e-5)


@pytest.mark.parametrize("name", ["looksam", "look_layer_sam"])
def test_by_default_a_tiny_radius_changes_the_run_only_a_little(name):
    def distance(**options):
        tx = optax.chain(getattr(sam_optax, name)(1e-3, **options), problem.base_optimizer())
        return abs(LOOKSAM.train(tx)[0] - plain).max()

    plain = reference.train(reference.plain(), problem.W0, problem.numpy_grad_fns())
    assert 0 < distance() < distance(alpha=0.3) / 10
