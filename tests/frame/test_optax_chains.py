"""The methods among Optax's own transformations."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import sam_optax
from tests import problem, reference
from tests.family import BY_NAME, RHO, assert_follows
from tests.frame.test_lowering import computed_branches
from tests.problem import W0, flat

SAM, LOOKSAM, MOMENTUM_SAM = BY_NAME["sam"], BY_NAME["looksam"], BY_NAME["momentum_sam"]
BATCH = problem.batch(0)
GRAD_FN = problem.grad_fn(BATCH)
G_S = reference.sam(RHO)(W0, problem.numpy_grad_fns()[0])


def first_update(tx, **extra_args):
    def update(params):
        return tx.update(GRAD_FN(params), tx.init(params), params, grad_fn=GRAD_FN, **extra_args)

    return flat(jax.jit(update)(problem.params())[0])


def test_sam_agrees_with_optax_contrib_in_opaque_mode():
    adversary = optax.chain(optax.contrib.normalize(), optax.sgd(RHO))
    theirs = optax.contrib.sam(problem.base_optimizer(), adversary, opaque_mode=True)

    @jax.jit
    def step(params, state, batch):
        grad_fn = jax.grad(lambda p, _: problem.loss(p, batch))
        updates, state = theirs.update(grad_fn(params, 0), state, params, grad_fn=grad_fn)
        return optax.apply_updates(params, updates), state

    assert_follows(SAM.train(SAM.optimizer())[0], SAM.train(theirs, step=step)[0])


def test_reduce_on_plateau_gets_its_value():
    tx = optax.chain(sam_optax.sam(RHO), optax.contrib.reduce_on_plateau())
    np.testing.assert_allclose(first_update(tx, value=1.0), G_S, atol=1e-5)


def test_one_value_fn_with_keywords_serves_sam_and_lbfgs():
    def value_fn(params, batch=None):
        return problem.loss(params, batch)

    params = problem.params()
    keywords = {"value": value_fn(params, BATCH), "value_fn": value_fn, "batch": BATCH}

    def update(tx, grads):
        return tx.update(grads, tx.init(params), params, grad=GRAD_FN(params), **keywords)[0]

    update = jax.jit(update, static_argnums=0)
    ours = update(optax.chain(sam_optax.sam(RHO), optax.lbfgs()), GRAD_FN(params))
    chex.assert_trees_all_close(ours, update(optax.lbfgs(), problem.nested(G_S)), atol=1e-5)


def test_clipping_acts_after_a_method_and_is_discarded_before_it():
    sam, clip = sam_optax.sam(RHO), optax.clip_by_global_norm(0.1)
    after, before = first_update(optax.chain(sam, clip)), first_update(optax.chain(clip, sam))
    np.testing.assert_allclose(after, 0.1 * reference.dual(G_S), atol=1e-6)
    np.testing.assert_allclose(before, G_S, atol=1e-5)


def test_frozen_leaves_are_neither_perturbed_nor_trained():
    tx = optax.chain(
        sam_optax.sam(RHO, mask={"dense": True, "norm": False}),
        optax.freeze({"dense": False, "norm": True}),
    )
    trained = problem.indicator(problem.DENSE_BIAS, problem.KERNEL)
    expected = trained * reference.sam(RHO, mask=trained)(W0, problem.numpy_grad_fns()[0])
    np.testing.assert_allclose(first_update(tx), expected, atol=1e-5)


@pytest.mark.parametrize("method", [SAM, LOOKSAM, MOMENTUM_SAM], ids=lambda m: m.name)
def test_apply_if_finite_skips_a_bad_batch_and_the_next_is_good(method):
    tx = method.optimizer(optax.apply_if_finite(problem.base_optimizer(), 5))
    step = jax.jit(problem.make_step(tx))
    _, params, state = problem.train(step, problem.params(), tx.init(problem.params()), range(3))
    skipped, state = step(params, state, (BATCH[0] * np.nan, BATCH[1]))
    chex.assert_trees_all_close(skipped, params, atol=1e-7)
    moved, state = step(skipped, state, problem.batch(3))
    # For LookSAM the bad step was a refresh, so this one reuses the g_v of step 0.
    options = {"k": 100} if method is LOOKSAM else {}
    expected = method.expected(**options)[3]
    np.testing.assert_allclose(flat(method.weights(state, moved)), expected, atol=2e-5)


def test_logged_scalars_are_read_from_a_chain():
    schedule = optax.linear_schedule(0.1, 0.8, 7)
    tx = LOOKSAM.optimizer(optax.adam(optax.cosine_decay_schedule(0.1, 3)), rho=schedule)
    step, params = jax.jit(problem.make_step(tx)), problem.params()
    state, log = tx.init(params), []
    for t in range(5):
        params, state = step(params, state, problem.batch(t))
        log.append([optax.tree.get(state, name) for name in ("radius", "num_second_grads", "age")])
    expected = [[0.1, 1, 0], [0.1, 1, 1], [0.1, 1, 2], [0.4, 2, 0], [0.4, 2, 1]]
    np.testing.assert_allclose(log, expected, rtol=1e-6)


def test_an_injected_rho_needs_no_branch_if_start_step_is_static():
    tx = optax.inject_hyperparams(sam_optax.sam, static_args="start_step")(RHO)
    params = problem.params()
    lowered = jax.jit(problem.make_step(tx)).lower(params, tx.init(params), BATCH)
    assert not computed_branches(lowered.as_text())


def test_injected_k_can_change_between_steps():
    tx = optax.inject_hyperparams(sam_optax.looksam)(RHO, k=100, g_v_dtype="bfloat16")
    params = problem.params()
    update = jax.jit(lambda state: tx.update(GRAD_FN(params), state, params, grad_fn=GRAD_FN)[1])
    state = optax.tree.set(update(update(tx.init(params))), k=jnp.int32(2))
    assert optax.tree.get(update(state), "num_second_grads") == 2


def test_momentum_sam_keeps_the_loop_at_distance_rho_against_the_momentum():
    _, params, state = MOMENTUM_SAM.train(MOMENTUM_SAM.optimizer())
    offset = flat(params) - flat(sam_optax.eval_params((state,), params))
    np.testing.assert_allclose(offset, -RHO * reference.dual(flat(state.momentum_grad)), atol=1e-6)


def test_a_parameter_may_share_a_name_with_a_state_field():
    params = {"radius": jnp.ones(2), "step": jnp.ones(2)}
    assert sam_optax.momentum_sam(optax.adam(0.1), 0.1).init(params).step == 0


def test_an_update_can_be_differentiated(x64):
    def second_update(rho):
        tx, params = sam_optax.looksam(rho, alpha=0.3), problem.params(jnp.float64)
        _, state = tx.update(GRAD_FN(params), tx.init(params), params, grad_fn=GRAD_FN)
        return tx.update(GRAD_FN(params), state, params, grad_fn=GRAD_FN)[0]["norm"]["bias"][0]

    def expected(rho):
        step = reference.looksam(rho)
        return [step(W0, problem.numpy_grad_fns()[0]) for _ in range(2)][1][36]

    slope = (expected(RHO + 1e-6) - expected(RHO - 1e-6)) / 2e-6
    np.testing.assert_allclose(jax.jit(jax.grad(second_update))(RHO), slope, rtol=1e-5)
