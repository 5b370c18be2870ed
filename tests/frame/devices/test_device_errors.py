"""Misuse of named axes gives an error, not another algorithm."""

import chex
import jax
import optax
import pytest
from jax.sharding import PartitionSpec as P

import sam_optax
from tests import problem
from tests.family import BY_NAME, each
from tests.frame.devices import layouts
from tests.frame.devices.layouts import local_step, under_pmap, under_shard_map, under_vmap

SUMMED = "is already summed or averaged over the axis 'data'"
both_frames = each([BY_NAME["looksam"], BY_NAME["momentum_sam"]])
typed_maps = pytest.mark.parametrize("under", [under_shard_map, under_vmap])


def run(step, tx):
    return step(problem.params(), tx.init(problem.params()), problem.batch(0))


def averaged(function):
    return lambda *args: jax.lax.pmean(function(*args), "data")


@both_frames
def test_gradient_that_shard_map_summed_by_itself(method):
    tx = method.optimizer(axis_name="data")
    with pytest.raises(ValueError, match=f"`grads` {SUMMED}.*local_params"):
        run(under_shard_map(problem.make_step(tx)), tx)


@typed_maps
@pytest.mark.parametrize("culprit", ["grads", "grad_fn", "value_fn"])
@pytest.mark.slow
def test_averaged_by_hand(under, culprit):
    tx = sam_optax.looksam(axis_name="data")

    @jax.jit  # The check must see through a function that was traced before it was mapped.
    def step(params, state, batch):
        def gradient(p):
            return problem.grad_fn(batch)(sam_optax.local_params(p, "data"))

        grads = (averaged(gradient) if culprit == "grads" else gradient)(params)
        second = {
            "grads": {"grad_fn": gradient},
            "grad_fn": {"grad_fn": averaged(gradient)},
            "value_fn": {"value_fn": averaged(lambda p: problem.loss(p, batch))},
        }
        return tx.update(grads, state, params, **second[culprit])

    with pytest.raises(ValueError, match=f"`{culprit}` {SUMMED}"):
        run(under(step), tx)


@typed_maps
@pytest.mark.parametrize("second_order", [False, True])
def test_value_and_grad_of_an_averaged_loss(under, second_order):
    gradient = sam_optax.value_and_grad(
        averaged(problem.loss), second_order=second_order, axis_name="data"
    )
    with pytest.raises(ValueError, match=f"`fun` {SUMMED}"):
        run(under(lambda params, _, batch: gradient(params, batch)), optax.identity())


def test_averaged_gradient_under_a_further_vmap():
    tx = sam_optax.sam(axis_name="data")

    def step(params, state, batch):
        def member(factor):
            gradient = averaged(jax.grad(lambda p: factor * problem.loss(p, batch)))
            return tx.update(gradient(params), state, params, grad_fn=gradient)

        return jax.vmap(member)(jax.numpy.ones(2))

    with pytest.raises(ValueError, match=SUMMED):
        run(under_vmap(step), tx)


@both_frames
@pytest.mark.parametrize("under", [jax.jit, under_shard_map, under_pmap, under_vmap])
def test_unknown_axis(method, under):
    tx = method.optimizer(axis_name="batch")
    with pytest.raises(ValueError, match=r"`axis_name='batch'`: no enclosing"):
        run(under(problem.make_step(tx)), tx)


def test_unknown_param_axis():
    tx = sam_optax.sam(axis_name="data")
    with pytest.raises(ValueError, match=r"`param_axes='model'`: no enclosing"):
        run(under_shard_map(local_step(tx, param_axes="model")), tx)


@each([BY_NAME["looksam"], BY_NAME["vasso"]])
def test_local_gradients_without_axis_name(method):
    tx = method.optimizer()
    with pytest.raises(ValueError, match="Give the method `axis_name='data'`"):
        run(under_shard_map(local_step(tx)), tx)


def on_slices(step, state_specs):
    specs = layouts.split_leading(problem.params(), "data"), state_specs
    mesh = layouts.make_mesh(data=layouts.SHARDS)
    return jax.jit(jax.shard_map(step, mesh=mesh, in_specs=(*specs, P("data")), out_specs=specs))


@both_frames
def test_axis_name_that_also_splits_the_parameters(method):
    """Averaging would add up the gradients of different weights."""
    tx = method.optimizer(axis_name="data")
    specs = layouts.split_leading(tx.init(problem.params()), "data")
    with pytest.raises(ValueError, match=r"`params` differ over the axis 'data'.*FSDP"):
        run(on_slices(lambda p, state, _: tx.update(p, state, p, grad_fn=lambda p: p), specs), tx)


@each([BY_NAME["sam"], BY_NAME["looksam"]])
@pytest.mark.slow
def test_parameters_cast_to_varying_are_refused_unless_declared_copies(method):
    tx = method.optimizer(optax.sgd(0.1), axis_name="data")

    def step(params, state, batch, **keywords):
        local, grad_fn = sam_optax.local_params(params, "data"), problem.grad_fn(batch)
        updates, state = tx.update(grad_fn(local), state, local, grad_fn=grad_fn, **keywords)
        return optax.apply_updates(params, updates), state

    with pytest.raises(sam_optax.SetupError, match="If each shard holds an equal copy"):
        run(under_shard_map(step), tx)
    result = run(under_shard_map(lambda *args: step(*args, param_axes=())), tx)
    chex.assert_trees_all_close(result, run(under_shard_map(local_step(tx)), tx), atol=1e-6)


@both_frames
def test_whole_state_for_split_parameters(method):
    tx = method.optimizer()
    with pytest.raises(ValueError, match=r"`state` does not fit.*shape \(4,\).*shape \(1,\)"):
        run(on_slices(lambda p, state, _: tx.update(p, state, p, grad_fn=lambda p: p), P()), tx)


def test_state_still_stacked_for_pmap():
    tx, params = sam_optax.sam(), problem.params()
    state = jax.tree.map(lambda x: jax.numpy.stack([x] * 4), tx.init(params))
    with pytest.raises(ValueError, match=r"`state` does not fit.*shape \(4,\)"):
        problem.make_step(tx)(params, state, problem.batch(0))
