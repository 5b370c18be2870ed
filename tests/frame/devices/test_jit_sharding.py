"""Data parallelism and FSDP under `jit`, where the method is not told about the devices."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P

import sam_optax
from tests import problem, reference
from tests.family import BY_NAME, RHO, every_method
from tests.frame.devices import layouts
from tests.frame.devices.layouts import (
    SHARDS,
    assert_ends_at,
    make_mesh,
    place,
    split_leading,
    three_kinds,
)

both_kinds = pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit], ids=str)


def gathered_loss(params, batch):
    """With explicit axes, a model says itself where its weights are gathered."""
    return problem.loss(jax.sharding.reshard(params, P()), batch)


def train(method, tx, step, mesh, param_specs):
    """The path and the last state. The step is compiled once, so shardings cannot drift."""
    with jax.set_mesh(mesh):
        params = place(problem.params(), mesh, param_specs)
        state = tx.init(params)

        def on_mesh(batch):
            return place(batch, mesh, P("data"))

        compiled = jax.jit(step).lower(params, state, on_mesh(problem.batch(0))).compile()
        _, params, state = problem.train(
            lambda params, state, batch: compiled(params, state, on_mesh(batch)), params, state
        )
        weights = jax.jit(method.weights)(state, params)
    return problem.flat(weights), params, state


def check_fsdp(method, kind):
    tx, mesh = method.optimizer(), make_mesh(kind, data=SHARDS)
    loss = gathered_loss if kind == AxisType.Explicit else problem.loss
    specs = split_leading(problem.params(), "data")
    w, params, state = train(method, tx, layouts.local_step(tx, None, loss), mesh, specs)
    assert_ends_at(w, method.expected())
    for x in jax.tree.leaves((params, state)):
        assert not x.ndim or x.sharding.shard_shape(x.shape)[0] == x.shape[0] // SHARDS


@every_method
def test_fsdp_with_explicit_axes(method):
    check_fsdp(method, AxisType.Explicit)


@three_kinds
@pytest.mark.slow
def test_fsdp_with_auto_axes(method):
    check_fsdp(method, AxisType.Auto)


@both_kinds
@pytest.mark.slow
def test_data_parallelism(kind):
    method = BY_NAME["looksam"]
    tx = method.optimizer()
    w, _, _ = train(method, tx, problem.make_step(tx), make_mesh(kind, data=SHARDS), P())
    assert_ends_at(w, method.expected())


@both_kinds
@pytest.mark.slow
def test_m_sharpness_with_fsdp(kind):
    method = BY_NAME["looksam"]
    tx, specs = method.optimizer(axis_name="data_shard"), split_leading(problem.params(), "data")
    local = layouts.local_step(tx, "data_shard")
    mapped = jax.vmap(local, (None, None, 0), None, axis_name="data_shard")

    def step(params, state, batch):
        return mapped(params, state, layouts.stacked(batch))

    if kind == AxisType.Explicit:
        # Each shard's gradient is whole, so the types cannot also split it over the same axis.
        out_specs = specs, split_leading(tx.init(problem.params()), "data")
        step = jax.sharding.auto_axes(step, out_sharding=out_specs)

    w, _, state = train(method, tx, step, make_mesh(kind, data=SHARDS), specs)
    assert_ends_at(w, method.expected(shards=SHARDS))
    assert not any(x.is_fully_replicated for x in jax.tree.leaves(optax.tree.get(state, "g_v")))


@both_kinds
@pytest.mark.slow
def test_the_library_gathers_nothing_even_at_extreme_scales(kind):
    """The gradient here is elementwise, so all communication is the library's."""
    # With GSAM's projection being LookSAM's, these hold every reduction in the library.
    ascent = sam_optax.smoothed_ascent(0.4, ascent=sam_optax.dual_norm_ascent(3))
    ascent = optax.chain(ascent, sam_optax.layerwise_ascent(3.0))
    tx, mesh = sam_optax.looksam(RHO, k=3, alpha=0.3, ascent=ascent), make_mesh(kind, data=SHARDS)

    def update(state, params, scale):
        def grad_fn(p):
            return jax.tree.map(lambda w: scale * jnp.sin(3 * w), p)

        return tx.update(grad_fn(params), state, params, grad_fn=grad_fn)

    with jax.set_mesh(mesh):
        params = place(problem.params(), mesh, split_leading(problem.params(), "data"))
        compiled = jax.jit(update).lower(tx.init(params), params, np.float32(1)).compile()
        program = compiled.as_text()
        for name in ("all-gather", "all-to-all", "collective-permute"):
            assert not layouts.collectives(program, name)
        assert set(layouts.collectives(program, "all-reduce")) == {()}

        for scale in np.float32([1, 1e-28, 1e25]):
            expected = reference.looksam(RHO, k=3, ascent=Chained())
            state = tx.init(params)
            for _ in range(2):
                u, state = compiled(state, params, scale)
                want = expected(problem.W0, [lambda w: np.sin(3 * w)])
                np.testing.assert_allclose(problem.flat(u) / scale, want, atol=2e-5)


class Chained(reference.Layerwise):
    """That chain of ascents on its first step, when the running mean is the gradient."""

    def __init__(self):
        super().__init__(problem.LAYERS, 3.0)

    def direction(self, g, w, rho, grad_fn):
        return super().direction(reference.dual(g, 3), w, rho, grad_fn)
