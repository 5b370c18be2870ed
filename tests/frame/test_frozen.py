"""With `frozen=`, a method gives the trajectory, state and cost of a tree without those leaves."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import sam_optax
from tests import problem, test_nnx
from tests.family import BY_NAME, assert_follows, each, every_method
from tests.frame.devices import layouts
from tests.problem import flat

FROZEN = {"base": True, "dense": False, "norm": False}
SAM, LOOKSAM, MOMENTUM = (BY_NAME[name] for name in ("sam", "looksam", "momentum_sam"))


def whole_params():
    """The base changes nothing in the problem, but its gradient is large."""
    base = {
        "matrix": jnp.eye(8),
        "int8": jnp.ones(8, jnp.int8),
        "float8": jnp.ones(8, jnp.float8_e4m3fn),
    }
    return {"base": base, **problem.params()}


def loss(params, batch):
    base = optax.tree.cast(params["base"], jnp.float32)
    x = batch[0] @ base["matrix"] * base["int8"] * base["float8"]
    return problem.loss(params, (x, batch[1]))


def gradient(batch):
    return jax.grad(lambda p: loss(p, batch), allow_int=True)


def selective():
    return optax.selective_transform(problem.base_optimizer(), freeze_mask=FROZEN)


def make_step(tx, keywords=lambda batch: {"grad_fn": gradient(batch)}):
    def step(params, state, batch):
        updates, state = tx.update(gradient(batch)(params), state, params, **keywords(batch))
        return optax.apply_updates(params, updates), state

    return step


def train(method, tx, step):
    def read(state, params):
        weights = dict(method.weights(state, params))
        chex.assert_trees_all_equal(weights.pop("base"), whole_params()["base"], strict=True)
        return weights

    return problem.train(step, whole_params(), tx.init(whole_params()), read=read)


@every_method
def test_trajectory_and_state(method):
    tx = method.optimizer(None if method.wraps else selective(), frozen=FROZEN)
    path, _, state = train(method, tx, jax.jit(make_step(tx)))
    assert_follows(path, method.expected())
    assert flat(state).size == flat(method.optimizer().init(problem.params())).size


@pytest.mark.parametrize(
    "keywords",
    [
        lambda batch: {"value_fn": lambda p: loss(p, batch)},
        lambda batch: {"grad_fn": sam_optax.GradWithAux(lambda p: (gradient(batch)(p), 1.0))},
        lambda batch: {"grad_fn": gradient(batch), "ascent_grad_fn": gradient(batch)},
    ],
    ids=["value_fn", "GradWithAux", "ascent_grad_fn"],
)
def test_every_kind_of_function_gets_the_whole_tree(keywords):
    tx = LOOKSAM.optimizer(selective(), frozen=lambda params: FROZEN)
    assert_follows(train(LOOKSAM, tx, jax.jit(make_step(tx, keywords)))[0], LOOKSAM.expected())


def test_value_and_grad():
    batch = problem.batch(0)
    _, grads = sam_optax.value_and_grad(loss, 0.3, frozen=FROZEN)(whole_params(), batch)
    assert not flat(grads.pop("base")).any()
    _, wanted = sam_optax.value_and_grad(problem.loss, 0.3)(problem.params(), batch)
    chex.assert_trees_all_close(grads, wanted, atol=1e-6)


@pytest.mark.devices
def test_under_shard_map():
    tx = LOOKSAM.optimizer(selective(), frozen=FROZEN, axis_name="data")

    def step(params, state, batch):
        updates, state = tx.update(None, state, params, grad_fn=gradient(batch))
        return optax.apply_updates(params, updates), state

    path, _, _ = train(LOOKSAM, tx, layouts.under_shard_map(step))
    assert_follows(path, LOOKSAM.expected(shards=4), shards=4)


def test_the_radius_is_steered_by_the_trained_weights_alone():
    tx, bare = SAM.optimizer(selective(), rho="auto", frozen=FROZEN), SAM.optimizer(rho="auto")
    path, _, _ = train(SAM, tx, jax.jit(make_step(tx)))
    np.testing.assert_allclose(path, SAM.train(bare)[0], atol=1e-4)


@each([SAM, LOOKSAM, MOMENTUM])
def test_frozen_leaves_cost_no_gradient_and_no_copy(method):
    base, x = [jnp.ones((256, 256))] * 3, jnp.ones((16, 256))
    lora = [(jnp.ones((256, 2)), jnp.ones((2, 256)))] * 3

    def lora_loss(base, lora):
        h = x
        for w, (a, b) in zip(base, lora, strict=True):
            h = jnp.tanh(h @ w + h @ a @ b)
        return h.sum()

    def compiled(tx, params, rest, loss):
        def step(params, state, rest):
            grad_fn = jax.grad(lambda p: loss(p, rest))
            updates, state = tx.update(grad_fn(params), state, params, grad_fn=grad_fn)
            return optax.apply_updates(params, updates), state

        return jax.jit(step, donate_argnums=(0, 1)).lower(params, tx.init(params), rest).compile()

    mask, adamw = (True, False), optax.adamw(0.1)
    tx = method.optimizer(optax.selective_transform(adamw, freeze_mask=mask), frozen=mask)
    ours = compiled(tx, (base, lora), None, lambda p, _: lora_loss(*p))
    by_hand = compiled(method.optimizer(adamw), lora, base, lambda p, rest: lora_loss(rest, p))
    assert ours.cost_analysis()["flops"] <= 1.01 * by_hand.cost_analysis()["flops"]
    scratch = [program.memory_analysis().temp_size_in_bytes for program in (ours, by_hand)]
    assert scratch[0] - scratch[1] < base[0].nbytes / 4


def check(*chain):
    params = {**problem.params(), "base": optax.tree.cast(whole_params()["base"], jnp.float32)}
    return sam_optax.check_setup(optax.chain(*chain), params, lambda p: loss(p, problem.batch(0)))


def test_the_check_counts_them_and_sees_an_optimiser_that_freezes_all():
    sam, adamw, freeze = sam_optax.sam(frozen=FROZEN), optax.adamw(0.1), optax.freeze(FROZEN)
    with pytest.raises(sam_optax.SetupError, match="No leaf is ever updated"):
        check(sam, optax.selective_transform(adamw, freeze_mask=True))
    report = check(sam, adamw, freeze)
    assert (report.perturbed_parameters, report.parameters) == (44, 44 + 80)
    assert check(sam_optax.momentum_sam(adamw, 0.1, frozen=FROZEN)).perturbed_leaves == 4


def test_no_step_lets_weight_decay_move_them():
    tx, params = SAM.optimizer(frozen={"dense": True, "norm": False}), problem.params()
    batch = problem.batch(0)
    state = sam_optax.linen.TrainState.create(apply_fn=None, params=params, tx=tx)
    grad_fn = problem.grad_fn(batch)
    by_name = SAM.optimizer(
        frozen=lambda p: jax.tree.map_with_path(lambda k, _: "dense" in str(k), p)
    )
    model, optimizer = test_nnx.create(by_name)
    sam_optax.nnx.step(model, optimizer, test_nnx.plain_loss, batch)
    for new in (
        state.apply_gradients(grads=grad_fn(params), grad_fn=grad_fn).params,
        state.take_step(problem.loss, batch)[0].params,
        test_nnx.weights(model),
    ):
        np.testing.assert_array_equal(problem.flat(new) == problem.W0, np.arange(44) < 36)


def test_nnx_with_frozen_agrees_with_wrt():
    def trained(wrt, **options):
        model = nnx.LoRALinear(8, 4, lora_rank=2, rngs=nnx.Rngs(0))
        optimizer = nnx.Optimizer(model, LOOKSAM.optimizer(optax.sgd(0.1), **options), wrt=wrt)
        step = nnx.jit(sam_optax.nnx.step, static_argnums=2)
        for t in range(4):
            step(model, optimizer, squared_error, problem.batch(t))
        return flat(nnx.state(model))

    def squared_error(model, batch):
        return jnp.mean((model(batch[0]) - batch[1]) ** 2)

    def is_base(params):
        return jax.tree.map_with_path(lambda path, _: "lora" not in str(path), params)

    wanted = trained(nnx.LoRAParam)
    np.testing.assert_allclose(trained(nnx.Param, frozen=is_base), wanted, atol=1e-6)
    assert abs(trained(nnx.LoRAParam, rho=0.0) - wanted).max() > 1e-3


def test_bad_masks_are_told():
    with pytest.raises(sam_optax.SetupError, match="`frozen` selects every"):
        sam_optax.sam(frozen=True).init(problem.params())
    with pytest.raises(ValueError, match="`frozen` must have the structure"):
        sam_optax.sam(frozen=FROZEN).init(problem.params())
