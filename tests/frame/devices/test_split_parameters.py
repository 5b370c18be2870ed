"""Inside `shard_map`, parameters that differ over an axis: slices of one model, or many models."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.sharding import PartitionSpec as P

import sam_optax
from tests import problem, reference
from tests.family import BY_NAME, RHO, assert_follows, each
from tests.frame.devices import layouts
from tests.frame.devices.layouts import SHARDS, make_mesh, on_host, split_leading
from tests.frame.devices.test_m_sharpness import second_order_gradient


def by_columns(tree):
    """Specs that split the output units over "model", but replicate the last bias."""

    def spec(path, x):
        if not x.ndim or jax.tree_util.keystr(path).endswith("['norm']['bias']"):
            return P()
        return P(None, "model") if x.ndim == 2 else P("model")

    return jax.tree.map_with_path(spec, tree)


def column_loss(params, batch):
    def own(whole):
        return jax.lax.dynamic_slice_in_dim(whole, 2 * jax.lax.axis_index("model"), 2, axis=-1)

    norm = {"scale": params["norm"]["scale"], "bias": own(params["norm"]["bias"])}
    return jax.lax.psum(problem.loss(params | {"norm": norm}, (batch[0], own(batch[1]))), "model")


# Between them, these reach every reduction in the library.
@each([BY_NAME[n] for n in ("look_layer_sam", "sam_p3", "vasso", "momentum_sam", "multistep_sam")])
@pytest.mark.slow
def test_data_and_model_axes_with_a_replicated_leaf(method):
    tx = method.optimizer(axis_name="data")
    specs = by_columns((problem.params(), tx.init(problem.params())))
    step = jax.shard_map(
        layouts.local_step(tx, loss=column_loss),
        mesh=make_mesh(data=SHARDS, model=2),
        in_specs=(*specs, P("data")),
        out_specs=specs,
    )
    assert_follows(method.train(tx, step=on_host(step))[0], method.expected(shards=SHARDS))


@pytest.mark.slow
def test_second_order_with_data_and_model_axes():
    gradient = sam_optax.value_and_grad(column_loss, RHO, second_order=True, axis_name="data")
    specs = by_columns(problem.params())
    mapped = jax.shard_map(
        lambda *args: gradient(*args)[1],
        mesh=make_mesh(data=SHARDS, model=2),
        in_specs=(specs, P("data")),
        out_specs=specs,
    )
    grads = jax.jit(mapped)(problem.params(), problem.batch(0))
    expected = [second_order_gradient(f, problem.W0) for f in problem.numpy_grad_fns(SHARDS)[0]]
    np.testing.assert_allclose(problem.flat(grads), np.mean(expected, axis=0), atol=2e-5)


@pytest.mark.parametrize("check_vma", [True, False])
@pytest.mark.slow
def test_fsdp_by_hand_at_any_scale_of_the_loss(check_vma):
    """At the extremes, sums of squares and of products leave float32's range."""
    method = BY_NAME["looksam"]
    tx = sam_optax.looksam(RHO, k=3, alpha=0.3)
    base = problem.base_optimizer()

    def step(params, state, batch, scale):
        def loss(slices):
            whole = jax.tree.map(lambda w: jax.lax.all_gather(w, "data", tiled=True), slices)
            return problem.loss(whole, batch) * scale / SHARDS

        grad_fn, axes = jax.grad(loss), None if check_vma else "data"
        u, own = tx.update(grad_fn(params), state[0], params, grad_fn=grad_fn, param_axes=axes)
        updates, rest = base.update(jax.tree.map(lambda x: x / scale, u), state[1], params)
        return optax.apply_updates(params, updates), (own, rest)

    params = problem.params()
    state = tx.init(params), base.init(params)
    specs = split_leading((params, state), "data")
    mapped = on_host(
        jax.shard_map(
            step,
            mesh=make_mesh(data=SHARDS),
            in_specs=(*specs, P("data"), P()),
            out_specs=specs,
            check_vma=check_vma,
        )
    )
    for scale in np.float32([1, 1e-28, 1e25]):
        path, _, _ = problem.train(lambda *args, s=scale: mapped(*args, s), params, state)
        assert_follows(path, method.expected())


def test_radius_when_shards_differ_hugely_in_size():
    """Only some shards take the norm's slow path, so that must hold no collective."""
    tx = sam_optax.perturbation(RHO)
    mapped = jax.shard_map(
        lambda g: tx.update(g, tx.init(g), g)[0],
        mesh=make_mesh(model=SHARDS),
        in_specs=P("model"),
        out_specs=P("model"),
    )
    mapped = jax.jit(mapped)
    for sizes in ([1e25, 1, 0, 3e25], [0, 1e-30, 2e-30, 0], [1e-30, 1, 2, 0], [0, 0, 0, 0]):
        g = np.repeat(sizes, 11) * problem.W0
        np.testing.assert_allclose(mapped(jnp.float32(g)), RHO * reference.dual(g), atol=1e-7)


MEMBERS = [problem.W0, -problem.W0]


def ensemble(tx):
    members = [problem.nested(w) for w in MEMBERS]
    return jax.tree.map(lambda *xs: jnp.stack(xs), *((p, tx.init(p)) for p in members))


def assert_members_train_alone(method, params):
    for i, w in enumerate(MEMBERS):
        expected = reference.train(method.reference(RHO), w, problem.numpy_grad_fns())[-1]
        member = jax.tree.map(lambda x, i=i: np.asarray(x)[i], params)
        np.testing.assert_allclose(problem.flat(member), expected, atol=2e-5)


@pytest.mark.parametrize(("static", "second_passes"), [(False, problem.STEPS), (True, 3)])
@pytest.mark.slow
def test_ensemble_under_vmap_saves_gradients_only_with_a_static_refresh(static, second_passes):
    method = BY_NAME["looksam"]
    tx, calls = method.optimizer(), []

    def step(params, state, batch, refresh):
        def counted(p):
            jax.debug.callback(lambda: calls.append(1))
            return problem.grad_fn(batch)(p)

        grads = problem.grad_fn(batch)(params)
        updates, state = tx.update(grads, state, params, grad_fn=counted, refresh=refresh)
        return optax.apply_updates(params, updates), state

    mapped = jax.jit(
        lambda carry, batch, refresh: jax.vmap(lambda c: step(*c, batch, refresh))(carry),
        static_argnums=2,
    )
    carry = ensemble(tx)
    for t in range(problem.STEPS):
        carry = mapped(carry, problem.batch(t), t % 3 == 0 if static else None)
    assert_members_train_alone(method, carry[0])
    jax.effects_barrier()
    assert len(calls) == second_passes


def test_ensemble_under_shard_map_with_no_param_axes():
    method = BY_NAME["looksam"]
    tx = method.optimizer()

    def step(params, state, batch):
        member = jax.tree.map(lambda x: x[0], (params, state))
        member = layouts.local_step(tx, None, param_axes=())(*member, batch)
        return jax.tree.map(lambda x: x[None], member)

    mapped = jax.shard_map(
        step,
        mesh=make_mesh(member=2),
        in_specs=(P("member"), P("member"), P()),
        out_specs=P("member"),
    )
    _, params, _ = problem.train(on_host(mapped), *ensemble(tx))
    assert_members_train_alone(method, params)


def test_value_and_grad_on_an_ensemble_under_shard_map():
    gradient = sam_optax.value_and_grad(problem.loss, RHO, param_axes=())
    mapped = jax.shard_map(
        jax.vmap(lambda params: gradient(params, problem.batch(0))[1]),
        mesh=make_mesh(member=2),
        in_specs=P("member"),
        out_specs=P("member"),
    )
    grads = jax.device_get(jax.jit(mapped)(ensemble(optax.identity())[0]))
    expected = reference.sam(RHO)(MEMBERS[1], problem.numpy_grad_fns()[0])
    second_member = jax.tree.map(lambda x: x[1], grads)
    np.testing.assert_allclose(problem.flat(second_member), expected, atol=2e-5)
