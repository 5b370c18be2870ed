"""A function that ignores its argument is refused, and unusual but right ones are left alone."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import sam_optax
from tests import problem, reference
from tests.family import BY_NAME, RHO, each
from tests.problem import flat

BATCH, PARAMS = problem.batch(0), problem.params()
traced_and_eager = pytest.mark.parametrize("jit", [jax.jit, lambda f: f], ids=["jit", "eager"])


def loss(params):
    return problem.loss(params, BATCH)


def decay(params):
    return 1e-4 * optax.tree.norm(params, squared=True)


# From the loop's parameters and first gradient, to the keywords of `update`.
SLIPS = {
    "value_fn": lambda w, g: {"value_fn": lambda q: loss(w)},
    "grad_fn of a closure": lambda w, g: {"grad_fn": jax.grad(lambda q: loss(w))},
    "the first gradient again": lambda w, g: {"grad_fn": lambda q: g},
    "inside jit": lambda w, g: {"grad_fn": jax.jit(lambda q: jax.grad(loss)(w))},
    "a plain lambda": lambda w, g: {"grad_fn": lambda q: jax.grad(loss)(w)},
    "an unused argument of a checkpoint": lambda w, g: {
        "value_fn": lambda q: jax.checkpoint(lambda _, w: loss(w))(q, w)
    },
    "only a cast": lambda w, g: {
        "value_fn": lambda q: (optax.tree.cast(q, "bfloat16"), loss(w))[1]
    },
    "the ascent": lambda w, g: {"value_fn": loss, "ascent_grad_fn": lambda q: jax.grad(loss)(w)},
}


@traced_and_eager
@pytest.mark.parametrize("slip", SLIPS)
def test_an_ignored_argument_is_told(slip, jit):
    def update(w):
        tx, g = sam_optax.sam(), jax.grad(loss)(w)
        return tx.update(g, tx.init(w), w, **SLIPS[slip](w, g))

    with pytest.raises(ValueError, match="not SAM"):
        jit(update)(PARAMS)


@each([method for method in BY_NAME.values() if not method.wraps])
def test_every_method_tells(method):
    tx = method.optimizer()
    with pytest.raises(ValueError, match="does not use"):
        jax.eval_shape(lambda w: tx.update(w, tx.init(w), w, value_fn=lambda q: loss(w)), PARAMS)


def test_a_penalty_on_the_argument_does_not_hide_it():
    tx = sam_optax.sam()
    with pytest.raises(ValueError, match="closes over"):
        jax.eval_shape(
            lambda w: tx.update(w, tx.init(w), w, value_fn=lambda q: loss(w) + decay(q)), PARAMS
        )


def test_a_penalty_towards_other_weights_does_not_hide_it_either():
    def near(q):
        return decay(optax.tree.sub(q, optax.tree.scale(0.5, PARAMS)))

    with pytest.raises(ValueError, match="closes over"):
        jax.jit(lambda w: sam_optax.value_and_grad(lambda q: loss(w) + near(q))(w))(PARAMS)


def test_a_mask_on_leaves_that_the_loss_never_uses_is_told():
    tx, params = sam_optax.sam(mask={"used": False, "spare": True}), {"used": PARAMS, "spare": 1.0}
    with pytest.raises(ValueError, match="`mask`"):
        jax.eval_shape(
            lambda w: tx.update(w, tx.init(w), w, value_fn=lambda q: loss(q["used"])), params
        )


def test_value_and_grad_tells():
    with pytest.raises(ValueError, match="`fun`"):
        jax.jit(lambda w: sam_optax.value_and_grad(lambda q: loss(w))(w))(PARAMS)


@jax.custom_vjp
def opaque(w):
    return w


opaque.defvjp(lambda w: (w, None), lambda _, g: (g,))
SLOPE = jnp.array([1.0, -2.0, 3.0])
# A loss of one vector, and its gradient in NumPy.
RIGHT = {
    "linear": (lambda w: SLOPE @ w, lambda w: np.array(SLOPE, float)),
    "a plain sum": (jnp.sum, np.ones_like),
    "custom_vjp": (lambda w: jnp.sum(opaque(w) ** 3), lambda w: 3 * w**2),
    "remat": (jax.checkpoint(lambda w: jnp.sum(w**3)), lambda w: 3 * w**2),
    "scan": (lambda w: jax.lax.scan(lambda c, x: (c + x**3, 0), 0.0, w)[0], lambda w: 3 * w**2),
    "a hinge at zero": (lambda w: jnp.sum(jax.nn.relu(-w)), np.zeros_like),
}


@traced_and_eager
@pytest.mark.parametrize("name", RIGHT)
def test_a_right_loss_that_leaves_a_leaf_unused_sets_off_nothing(name, jit):
    (function, gradient), tx = RIGHT[name], sam_optax.sam(RHO)
    params, grad_fn = [jnp.arange(1.0, 4), jnp.ones(2)], jax.grad(lambda p: function(p[0]))
    u, _ = jit(lambda w: tx.update(grad_fn(w), tx.init(w), w, grad_fn=grad_fn))(params)
    np.testing.assert_allclose(u[0], reference.sam(RHO)(np.arange(1.0, 4), [gradient]), rtol=1e-5)


def test_a_teacher_at_the_unperturbed_weights_sets_off_nothing():
    @jax.jit
    def update(w):
        tx, grad_fn = sam_optax.sam(RHO), jax.grad(lambda q: loss(q) + jnp.sin(loss(w)))
        return tx.update(grad_fn(w), tx.init(w), w, grad_fn=grad_fn)[0]

    expected = reference.sam(RHO)(problem.W0, problem.numpy_grad_fns()[0])
    np.testing.assert_allclose(flat(update(PARAMS)), expected, atol=1e-5)


def test_a_gradient_that_cannot_be_traced_sets_off_nothing():
    tx, w = sam_optax.sam(RHO), jnp.ones(2)
    u, _ = tx.update(w, tx.init(w), w, grad_fn=lambda q: np.ones(2) + 0 * np.asarray(q))
    np.testing.assert_array_equal(u, w)
