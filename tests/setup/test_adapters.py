"""What `step` and the Flax adapters tell the user, and what they pass on."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from optax import chain

import sam_optax as s
from sam_optax.linen import TrainState
from tests.setup.test_check import FAULTS, PARAMS, SAM, SGD, loss


class Model(nnx.Module):
    def __init__(self):
        self.bias, self.kernel = nnx.Param(PARAMS["bias"]), nnx.Param(PARAMS["kernel"])


def model_loss(model):
    return loss({"bias": model.bias[...], "kernel": model.kernel[...]})


def linen_step(tx, **keywords):
    def step(state):
        grads = jax.grad(loss)(state.params)
        return state.apply_gradients(grads=grads, grad_fn=jax.grad(loss), **keywords).params

    return jax.jit(step)(TrainState.create(apply_fn=None, params=PARAMS, tx=tx))


def nnx_step(tx, loss_fn=model_loss, wrt=nnx.Param, **keywords):
    model = Model()
    step = nnx.jit(lambda m, o: s.nnx.step(m, o, loss_fn, **keywords))
    step(model, nnx.Optimizer(model, tx, wrt=wrt))
    return {"bias": model.bias[...], "kernel": model.kernel[...]}


def take_step(tx, **keywords):
    state = TrainState.create(apply_fn=None, params=PARAMS, tx=tx)
    return jax.jit(lambda state: state.take_step(loss, **keywords)[0].params)(state)


def plain_step(tx, **keywords):
    return jax.jit(lambda w: s.step(tx, loss, w, tx.init(w), **keywords)[0])(PARAMS)


every_step = pytest.mark.parametrize("step", [plain_step, take_step, linen_step, nnx_step])


@every_step
@pytest.mark.parametrize(
    "name",
    [
        "a clip that ordinary gradients never reach",
        "accumulation around",
        "after an optimiser that warms up",
        "two methods",
        "a guard around",
        "a slow schedule after momentum_sam",
        "a plateau rule after momentum_sam",
    ],
)
def test_a_fault_in_the_chain_is_refused(step, name):
    tx, message = FAULTS[name]
    with pytest.raises(s.SetupError, match=message):
        step(tx, **({"value": 1.0} if "plateau" in name else {}))


@every_step
@pytest.mark.parametrize("tx", [chain(SAM, SGD), s.momentum_sam(SGD, 0.1)], ids=["sam", "momentum"])
@pytest.mark.parametrize(
    "keyword",
    [{"rho": 1.0}, {"frozen": lambda p: p}, {"probe": False}, {"mode": "train"}, {"value": 1.0}],
    ids=lambda keyword: next(iter(keyword)),
)
def test_a_keyword_that_nothing_uses_is_refused(step, tx, keyword):
    with pytest.raises(TypeError, match=f"`{next(iter(keyword))}`"):
        step(tx, **keyword)


@every_step
def test_a_keyword_that_is_optional_and_no_array_reaches_the_optimiser(step):
    def update(u, state, _, *, mode="train", **__):
        return optax.tree.scale(0.0 if mode == "rest" else 1.0, u), state

    tx = chain(SAM, SGD, optax.GradientTransformationExtraArgs(optax.init_empty_state, update))
    np.testing.assert_array_equal(step(tx, mode="rest")["bias"], 0)


@every_step
def test_a_method_alone_is_told(step):
    with pytest.raises(s.SetupError, match="no optimiser"):
        step(SAM)


@every_step
def test_a_wrapper_that_hides_the_step_from_its_method_is_told(step):
    def update(*args, grad_fn, **rest):
        return SAM.update(*args, grad_fn=lambda w: grad_fn(w), **rest)

    with pytest.raises(s.SetupError, match="replaces the step's `grad_fn`"):
        step(chain(SAM._replace(update=update), SGD))
    with pytest.raises(ValueError, match="goes after the method"):
        step(chain(optax.GradientTransformation(*SAM), SGD))


def test_linen_s_baseline_does_not_decay_an_integer():
    tx = optax.add_decayed_weights(-0.5)
    state = TrainState.create(apply_fn=None, params={"n": jnp.int32(8), "w": 8.0}, tx=tx)
    assert state.apply_gradients(grads={"n": 0, "w": 0.0}).params == {"n": 8, "w": 4}


@every_step
def test_an_identity_before_the_method_is_no_fault(step):
    got, expected = step(chain(optax.identity(), SAM, SGD)), step(chain(SAM, SGD))
    np.testing.assert_allclose(got["bias"], expected["bias"], rtol=1e-6)


@every_step
def test_extra_arguments_reach_the_optimiser(step):
    by_value = optax.GradientTransformationExtraArgs(
        optax.init_empty_state,
        lambda u, state, _, *, value, **__: (optax.tree.scale(value, u), state),
    )
    got = step(chain(SAM, SGD, optax.contrib.reduce_on_plateau(), by_value), value=0.5)
    np.testing.assert_allclose(got["bias"], step(chain(SAM, SGD))["bias"] / 2, rtol=1e-6)


@every_step
def test_a_keyword_that_only_the_user_s_optimiser_knows(step):
    noisy = optax.GradientTransformationExtraArgs(
        optax.init_empty_state,
        lambda u, state, _, *, key, **__: (optax.tree.scale(jax.random.uniform(key), u), state),
    )
    key = jax.random.key(0)
    expected = jax.random.uniform(key) * step(chain(SAM, SGD))["bias"]
    np.testing.assert_allclose(step(chain(SAM, SGD, noisy), key=key)["bias"], expected, rtol=1e-6)


def test_nnx_s_own_update_with_no_gradient_is_told():
    model = Model()
    optimizer = nnx.Optimizer(model, chain(SAM, SGD), wrt=nnx.Param)
    with pytest.raises(ValueError, match=r"call `sam_optax\.nnx\.step`"):
        optimizer.update(model, None, grad_fn=lambda p: p)


def test_linen_steps_with_a_transformation_that_takes_no_keywords():
    with pytest.warns(s.NoMethodWarning):
        got = linen_step(optax.scale(-0.1))
    np.testing.assert_allclose(got["bias"], -0.1 * jax.grad(loss)(PARAMS)["bias"], rtol=1e-6)


@pytest.mark.parametrize(
    "keyword", [{"batch_stats": {"mean": jnp.ones(2)}}, {"steps": 3}, {"totals": {"loss": 1.0}}]
)
def test_linen_does_not_drop_a_field_that_it_lacks(keyword):
    with pytest.raises(TypeError, match="is no field"):
        linen_step(chain(SAM, SGD), **keyword)


class LookAlike(NamedTuple):
    step: Any
    radius: Any


@pytest.mark.parametrize("step", [linen_step, nnx_step])
def test_a_state_with_the_same_fields_is_not_taken_for_a_method(step):
    other = optax.GradientTransformation(
        lambda _: LookAlike(jnp.zeros(()), jnp.zeros(())), lambda u, state, _: (u, state)
    )
    with pytest.warns(s.NoMethodWarning):
        step(chain(other, SGD))


def test_nnx_tells_of_functions_that_it_would_not_use():
    with pytest.raises(TypeError, match="`value_fn`"):
        nnx_step(chain(SAM, SGD), value_fn=loss)
    with pytest.raises(TypeError, match="`grad_fn` cannot be given"):
        nnx_step(chain(SAM, SGD), grad_fn=jax.grad(loss))


def test_the_loss_may_share_a_name_with_a_keyword_of_take_step():
    state = TrainState.create(
        apply_fn=None, params={"w": 1.0}, tx=chain(s.sam(0.5), optax.sgd(1.0))
    )
    state, _ = state.take_step(lambda p, has_aux=True: (p["w"] ** 2, None), has_aux=True)
    assert state.params["w"] == -2


def test_a_split_nnx_optimiser_is_not_taken_for_a_plain_one():
    model = Model()
    _, state = nnx.split(
        (model, nnx.Optimizer(model, chain(s.sam("held_out"), SGD), wrt=nnx.Param))
    )
    with pytest.raises(TypeError, match="merge it"):
        s.report_losses(state, 1.0, 1.0)
    with pytest.raises(TypeError, match="merge it"):
        s.metrics(state)


def test_nnx_tells_of_a_wrt_that_matches_nothing():
    with pytest.raises(s.SetupError, match="`wrt="):
        nnx_step(chain(SAM, SGD), wrt=nnx.LoRAParam)


@pytest.mark.parametrize("jit", [nnx.jit, lambda f: f], ids=["jit", "eager"])
@pytest.mark.parametrize("cuts", [{}, {"ascent_fraction": 0.5, "microbatches": 2}], ids=str)
@pytest.mark.parametrize("decay", [0, 1e-4])
@pytest.mark.parametrize("is_global", [False, True])
def test_nnx_refuses_a_loss_that_closes_over_the_model(jit, cuts, decay, is_global):
    outer = nnx.Linear(2, 2, rngs=nnx.Rngs(0))

    def step(model, optimizer):
        def loss_fn(given, x):
            value = jnp.mean((outer if is_global else model)(x) ** 2)
            return value + decay * jnp.sum(given.kernel[...] ** 2) if decay else value

        return s.nnx.step(model, optimizer, loss_fn, jnp.ones((4, 2)), **cuts)

    with pytest.raises(s.SetupError, match="not SAM"):
        jit(step)(outer, nnx.Optimizer(outer, chain(SAM, SGD), wrt=nnx.Param))
