"""What is particular to CrAM. `family.py` puts it through all that every method must do."""

import pickle

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import export
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P

import sam_optax
from sam_optax import compression, cram
from sam_optax.compression import _trial as guard
from tests import problem, reference
from tests.family import RHO, Method, assert_follows, like
from tests.frame.devices import layouts
from tests.frame.devices.test_split_parameters import by_columns, column_loss
from tests.frame.test_lowering import computed_branches
from tests.problem import KERNEL


def share(t, seed=7):
    key = jax.random.fold_in(jax.random.key(seed), t)
    return 0.2 + 0.6 * float(jax.random.uniform(key, dtype=jnp.float32))


def prune_and_round(x, t):
    x, kept = reference.pruned(x, share(t), KERNEL)
    x[KERNEL] = reference.rounded(x[KERNEL], 4)
    return x, kept


BOTH = compression.chain(
    compression.prune(0.2, up_to=0.8), compression.quantize(4, by_channel=False)
)
DRAWN = Method(
    "drawn", cram, {"compress": BOTH, "seed": 7}, like(reference.cram, compress=prune_and_round)
)
OURS = [
    compression.prune(0.3, up_to=0.9),
    compression.prune([0.5, 0.9], by_layer=True),
    compression.prune_n_m(),
    compression.quantize([2, 4]),
    compression.quantize(4, group_size=2),
]


def test_each_step_has_a_new_key_and_a_resumed_run_goes_on_with_them(x64):
    tx, params = DRAWN.optimizer(), problem.params(jnp.float64)
    step = jax.jit(problem.make_step(tx))
    first, *saved = problem.train(step, params, tx.init(params), range(3))
    rest = problem.train(step, *pickle.loads(pickle.dumps(saved)), range(3, problem.STEPS))[0]
    assert_follows(np.vstack([first, rest]), DRAWN.expected(), tolerance=1e-7)


def test_the_gradient_flows_through_any_function_and_the_authors_update_can_be_had(x64):
    method = cram(
        lambda params, key: jax.tree.map(jnp.sin, params),
        RHO,
        ascent=sam_optax.unnormalized_ascent(),
    )
    tx, params = optax.chain(method, optax.scale(2)), problem.params(jnp.float64)
    grad_fn, f = problem.grad_fn(problem.batch(0)), problem.numpy_grad_fn(*problem.batch(0))
    u, _ = tx.update(grad_fn(params), tx.init(params), params, grad_fn=grad_fn)
    x = problem.W0 + RHO * f(problem.W0)
    np.testing.assert_allclose(problem.flat(u), f(problem.W0) + np.cos(x) * f(np.sin(x)), 1e-12)


def update(compress, params=None, **keywords):
    params = params or {"bias": jnp.ones(2), "kernel": jnp.array([[1.0, -4.0], [3.0, 2.0]])}
    tx = cram(compress, 0.0, frozen=keywords.pop("frozen", None))
    keywords = keywords or {"grad_fn": lambda p: p}
    return tx.update(params, tx.init(params), params, **keywords)[0]


def test_refresh_false_takes_a_plain_step():
    assert update(OURS[0], refresh=False)["kernel"].tolist() == [[1, -4], [3, 2]]


def test_statistics_come_from_the_dense_model():
    grad_fn = sam_optax.GradWithAux(lambda p: (p, p["kernel"].sum()))
    assert update(compression.prune(0.5), grad_fn=grad_fn)["kernel"].tolist() == [[0.5, -4], [3, 1]]
    assert grad_fn.aux == 2


def test_frozen_leaves_are_compressed_as_they_will_be_at_the_end():
    def loss(p):
        return p["bias"] @ p["kernel"].sum(0)

    frozen = {"bias": False, "kernel": True}
    for keywords in ({"value_fn": loss}, {"grad_fn": jax.grad(loss)}):
        u = update(compression.prune(0.5), frozen=frozen, **keywords)
        assert u["bias"].tolist() == [(1 + 3) / 2, (1 - 4) / 2]
        assert not u["kernel"].any()


def by_largest(w):
    return jnp.round(w / w.max()) * w.max()


def by_einsum(w):
    step = abs(w).max(0) / 7
    return jnp.einsum("io,o->io", jnp.round(w / step), step)


TURN = np.float32([[0.6, 0.8], [-0.8, 0.6]])


def through(dtype, largest):
    def function(w):
        step = abs(w).max() / largest
        return (w / step).astype(dtype).astype(w.dtype) * step

    return function


def on_kernel(function):
    return lambda params, key: params | {"kernel": function(params["kernel"])}


@pytest.mark.parametrize(
    ("compress", "message"),
    [
        (lambda p, key: {"kernel": p["kernel"]}, r"at \['bias'\] it gave nothing for float32\[2\]"),
        (lambda p, key: None, "same structure"),
        (on_kernel(jnp.ravel), r"float32\[4\] for float32\[2, 2\]"),
        (on_kernel(lambda w: w.astype(jnp.int8)), r"int8\[2, 2\] for float32"),
        (on_kernel(jnp.round), r"to \['kernel'\].*straight-through"),
        (on_kernel(jax.jit(by_largest)), "straight-through"),
        (on_kernel(lambda w: jnp.where(w > 0, 1, -1) * abs(w).mean(0)), "straight-through"),
        (on_kernel(lambda w: (w / w.max()).astype(int).astype(w.dtype) * w.max()), "straight-"),
        (on_kernel(jax.checkpoint(by_largest)), "straight-through"),
        (on_kernel(by_einsum), "straight-through"),
        (on_kernel(lambda w: by_largest(w @ TURN) @ TURN.T), "straight-through"),
        (on_kernel(lambda w: jnp.round(w * 100) / 100), "straight-through"),
        (on_kernel(lambda w: jax.lax.map(by_largest, w)), "straight-through"),
        (on_kernel(lambda w: jax.lax.cond(w[0, 0] > 0, by_largest, by_largest, w)), "straight-"),
        (on_kernel(lambda w: w.astype(jnp.float8_e4m3fn).astype(w.dtype)), "straight-through"),
        (lambda p, key: p.update(kernel=p["kernel"].ravel()) or p, r"float32\[4\] for"),
        (lambda p, key: jax.lax.stop_gradient(p), "straight-through"),
        (lambda p, key: jax.tree.map(jnp.zeros_like, p), "straight-through"),
        (0.5, "`compress` must be a function"),
    ],
)
def test_a_compress_that_cannot_work_is_refused(compress, message):
    with pytest.raises((TypeError, ValueError), match=message):
        jax.eval_shape(lambda: update(compress))


PLAIN_ROUNDINGS = {
    "sign": jnp.sign,
    "sign and mean": lambda w: jnp.where(w > 0, 1, -1) * abs(w).mean(0),
    "int8": through(jnp.int8, 127),
    "float8": through(jnp.float8_e4m3fn, 448),
    "in a scan": lambda w: jax.lax.map(by_largest, w),
    "after pruning": lambda w: by_einsum(w * largest(w, 0.5)),
}


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16])
@pytest.mark.parametrize("function", PLAIN_ROUNDINGS.values(), ids=PLAIN_ROUNDINGS)
def test_plain_rounding_of_one_layer_is_refused(function, dtype):
    params = {"bias": jnp.ones(8), "kernel": jnp.ones((32, 8), dtype)}
    with pytest.raises(ValueError, match=r"to \['kernel'\].*straight-through"):
        jax.eval_shape(lambda: update(on_kernel(function), params))


@pytest.mark.parametrize(
    ("function", "expected"),
    [
        (lambda w: w + jax.lax.stop_gradient(jnp.sign(w) - w), [[1, -2.5], [2, 1.5]]),
        (lambda w: jnp.where(abs(w) > abs(w).mean(), w, 0), [[0.5, -4], [3, 1]]),
        (lambda w: jnp.broadcast_to(w.mean(0), w.shape), [[1.5, -2.5], [2.5, 0.5]]),
        (jnp.zeros_like, [[0.5, -2], [1.5, 1]]),
        (lambda w: jax.lax.map(lambda row: row * (row > 1), w), [[0.5, -2], [3, 2]]),
    ],
    ids=["declared", "a mask", "shared weights", "a dropped layer", "a scan"],
)
def test_one_that_can_is_not(function, expected):
    assert update(on_kernel(function))["kernel"].tolist() == expected


def of_low_rank(w):
    u, sizes, v = jnp.linalg.svd(w, full_matrices=False)
    return u[:, :2] * sizes[:2] @ v[:2]


def largest(w, share):
    return abs(w) >= jnp.quantile(abs(w), 1 - share)


def with_surrogate(new, surrogate):
    return surrogate + jax.lax.stop_gradient(new - surrogate)


@pytest.mark.parametrize(
    "function",
    [
        of_low_rank,
        lambda w: w * largest(w, 0.02),
        lambda w: jnp.where(largest(w, 0.1), w, w.mean()),
        lambda w: with_surrogate(jnp.sign(w), jax.nn.sigmoid(w)),
        lambda w: with_surrogate(jnp.round(w * 800).clip(-8, 7) / 800, w.clip(-0.01, 0.01)),
        lambda w: w.astype(jnp.float16).astype(w.dtype),
        lambda w: w[::-1],
        lambda w: with_surrogate(jnp.sign(w), w / 1000),
        lambda w: (w * largest(w, 0.5)).clip(-0.02, 0.02),
    ],
    ids=[
        *("low rank", "2% kept", "to a mean", "a surrogate", "a fixed range", "float16", "moved"),
        *("a faint surrogate", "pruned and clipped"),
    ],
)
def test_a_function_with_a_gradient_of_any_kind_is_trained_through(function):
    w = jax.random.normal(jax.random.key(0), (16, 8)) / 100
    expected = (w + jax.grad(lambda w: jnp.sum(function(w) ** 2) / 2)(w)) / 2
    found = update(on_kernel(function), {"kernel": w})["kernel"]
    np.testing.assert_allclose(found, expected, atol=1e-6)


def test_frozen_leaves_need_no_gradient():
    frozen = {"bias": False, "kernel": True}
    assert update(on_kernel(jnp.round), frozen=frozen)["bias"].tolist() == [1, 1]


def test_the_gradient_is_tried_whatever_the_function_closes_over():
    def step(size, key, rounding):
        def function(w):
            return rounding(w / size + jax.random.uniform(key, w.shape) / 4) * size

        return update(on_kernel(function))["kernel"]

    step, key = jax.jit(step, static_argnums=2), jax.random.key(0)
    found = step(1.0, key, lambda w: with_surrogate(jnp.round(w), w))
    np.testing.assert_allclose(found, [[1, -4], [3, 2]], atol=1e-6)
    with pytest.raises(ValueError, match="straight-through"):
        step(1.0, key, jnp.round)
    with pytest.raises(ValueError, match="the weights that it is given"):
        jax.jit(lambda params: update(lambda *_: params, params))({"kernel": jnp.eye(2)})


def test_the_trial_is_made_once_on_a_bounded_part_and_never_of_our_compressors(monkeypatch):
    sizes, trial = [], guard._trial
    monkeypatch.setattr(guard, "_MOST_WEIGHTS", 100)
    monkeypatch.setattr(
        guard, "_trial", lambda *x: sizes.append([w.size for w in x[1]]) or trial(*x)
    )
    params = [jnp.ones((16, n)) for n in (64, 4, 8)]
    for compress in (OURS[0], compression.chain(OURS[0], lambda params, key: params)):
        tx = cram(compress)
        for _ in range(2):
            tx.update(params, tx.init(params), params, grad_fn=lambda p: p)
    assert sizes == [[64, 128]]
    with pytest.raises(ValueError, match=r"to \[0\].*straight-through"):
        update(lambda p, key: [jnp.round(p[0]), *p[1:]], params)
    assert update(lambda p, key: [jnp.zeros_like(p[0]), *p[1:]], params)[0][0, 0] == 0.5


@pytest.mark.devices
@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit], ids=str)
def test_the_gradient_is_tried_on_a_mesh(kind):
    mesh, w = layouts.make_mesh(kind, data=4), jnp.arange(32.0).reshape(16, 2)

    def step(w, function):
        return update(on_kernel(function), {"bias": w, "kernel": w})["kernel"]

    def by_shard(w, function):
        specs = {"mesh": mesh, "in_specs": P("data"), "out_specs": P("data")}
        return jax.shard_map(lambda w: step(w, function), **specs)(w)

    def shared(w):  # This cannot be tried on one device.
        return w * (w < jax.lax.pmax(jax.lax.stop_gradient(w).max(), "data"))

    def on_a_shared_grid(w):
        size = jax.lax.pmax(jax.lax.stop_gradient(w).max(), "data")
        return jnp.round(w / size) * size

    with jax.set_mesh(mesh):
        split = layouts.place(w, mesh, P("data"))
        for each in (step, by_shard):
            with pytest.raises(ValueError, match="straight-through"):
                jax.jit(each, static_argnums=1)(split, by_einsum)
        with pytest.raises(ValueError, match=r"to \['kernel'\].*straight-through"):
            jax.jit(by_shard, static_argnums=1)(split, on_a_shared_grid)
        masked = jax.jit(lambda w: step(w, lambda x: x * (w < 31)))(split)
        for found in (masked, jax.jit(by_shard, static_argnums=1)(split, shared)):
            np.testing.assert_array_equal(found, np.where(np.asarray(w) < 31, w, 15.5))


@pytest.mark.devices
@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit], ids=str)
@pytest.mark.parametrize("spec", [P(None, "data"), P(None, None, "data")], ids=str)
def test_a_short_last_group_is_the_same_on_a_mesh(kind, spec):
    params = {"kernel": np.random.default_rng(0).normal(size=(2, 12, 4)).astype(np.float32)}
    compress = jax.jit(compression.quantize(4, group_size=8, stacked=True))
    expected = compress(params)["kernel"]
    with jax.set_mesh(mesh := layouts.make_mesh(kind, data=4)):
        found = compress(layouts.place(params, mesh, spec))["kernel"]
    np.testing.assert_allclose(found, expected, atol=1e-6)


@pytest.mark.devices
def test_the_layers_of_a_stack_that_shard_map_splits_are_not_ranked_together():
    def prune(w):
        return compression.prune(0.5, by_layer=True, stacked=True).in_training(w, None, ("data",))

    specs = {"mesh": layouts.make_mesh(data=4), "in_specs": P("data"), "out_specs": P("data")}
    with pytest.raises(ValueError, match="whole layers"):
        jax.shard_map(prune, **specs)(jnp.ones((4, 2, 2)))


def test_tied_weights_share_their_gradient():
    u = update(lambda p, key: [p[0], p[0].T], [jnp.ones((2, 2)), 4 * jnp.ones((2, 2))])
    assert [x[0, 0] for x in u] == [1.5, 2]


def test_a_radius_that_steers_itself_is_refused():
    with pytest.raises(TypeError, match=r"`cram`.*would measure the compression"):
        cram(OURS[0], "auto")


def large_step(compress):
    tx = cram(compress)

    def step(params):
        return tx.update(params, tx.init(params), params, grad_fn=lambda p: p)[0]

    rng = np.random.default_rng(0)
    return jax.jit(step), [{"w": jnp.float32(rng.normal(size=(256, 128)))} for _ in range(2)]


@pytest.mark.parametrize("compress", OURS)
def test_an_accelerator_gets_no_loop_no_branch_and_no_sort_of_a_leaf(compress):
    step, params = large_step(compress)
    for platform in ("cuda", "tpu"):
        module = export.export(step, platforms=[platform])(params).mlir_module()
        assert "stablehlo.while" not in module
        assert not computed_branches(module)
        assert "x32768x" not in module.replace("<", "x")  # No leaf is flattened.


def test_an_accelerator_s_cut_off_is_the_cpu_s(request):
    params = [np.round(10 * layer["w"]) for layer in large_step(OURS[0])[1]]
    expected = compression.prune(0.7).in_training(params, None)
    request.getfixturevalue("loop_free")
    with jax.disable_jit():
        found = compression.prune(0.7).in_training(params, None)
    np.testing.assert_array_equal(problem.flat(found), problem.flat(expected))


@pytest.mark.devices
@pytest.mark.slow
@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit], ids=str)
def test_no_sharded_leaf_is_gathered(kind):
    compress, mesh = compression.chain(*OURS), layouts.make_mesh(kind, data=4)
    step, params = large_step(compress)
    final = jax.jit(compress.at(sparsity=0.6, bits=4))
    for function in (step, final):
        expected = problem.flat(function(params))
        with jax.set_mesh(mesh):
            split = layouts.place(params, mesh, [{"w": P("data")}, {"w": P(None, "data")}])
            compiled = function.lower(split).compile()
            np.testing.assert_allclose(problem.flat(compiled(split)), expected, atol=1e-5)
        program = compiled.as_text()
        for name in ("all-gather", "all-to-all", "collective-permute", "all-reduce"):
            assert all(np.prod(shape) <= 4097 for shape in layouts.collectives(program, name))


@pytest.mark.devices
@pytest.mark.slow
def test_every_replica_draws_alike_and_shards_of_a_leaf_are_ranked_together():
    tx = DRAWN.optimizer(axis_name="data")
    specs = by_columns((problem.params(), tx.init(problem.params())))
    step = jax.shard_map(
        layouts.local_step(tx, loss=column_loss),
        mesh=layouts.make_mesh(data=4, model=2),
        in_specs=(*specs, P("data")),
        out_specs=specs,
    )
    assert_follows(DRAWN.train(tx, step=layouts.on_host(step))[0], DRAWN.expected(shards=4))
