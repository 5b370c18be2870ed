"""`sam_optax.step` against the float64 references, with each of its keywords."""

import collections

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import sam_optax
from tests import problem, reference, test_nnx
from tests.family import BY_NAME, METHODS, RHO, assert_follows, each, each_thoroughly, every_method
from tests.frame import test_cheap_ascent
from tests.frame.devices import layouts
from tests.problem import STEPS, flat

SAM, LOOKSAM, MOMENTUM_SAM = (BY_NAME[name] for name in ("sam", "looksam", "momentum_sam"))
SGD = optax.sgd(0.1)
PARAMS, BATCH = problem.params(), problem.batch(0)


def stepper(tx, loss=problem.loss, **keywords):
    return lambda params, state, batch: sam_optax.step(tx, loss, params, state, batch, **keywords)[
        :2
    ]


def one_step(tx, loss, *args, params=PARAMS, **keywords):
    return jax.jit(lambda p: sam_optax.step(tx, loss, p, tx.init(p), *args, **keywords))(params)


@every_method
@pytest.mark.parametrize("microbatches", [None, 4])
def test_every_method_follows_its_reference(method, microbatches):
    tx = method.optimizer()
    path, _, _ = method.train(tx, step=jax.jit(stepper(tx, microbatches=microbatches)))
    assert_follows(path, method.expected())


def test_without_jit_the_loss_may_look_at_values():
    def loss(params, batch):
        return problem.loss(params, batch) if params["norm"]["scale"].sum() < 1e9 else 0.0

    tx = SAM.optimizer()
    assert_follows(SAM.train(tx, step=stepper(tx, loss))[0], SAM.expected())


@pytest.mark.parametrize("tx", [problem.base_optimizer(), optax.scale(-0.1)], ids=["chain", "bare"])
def test_a_plain_optimiser_takes_a_plain_step(tx):
    params, _, loss = one_step(tx, problem.loss, BATCH, ascent_fraction=0.5, microbatches=2)
    updates, _ = tx.update(problem.grad_fn(BATCH)(PARAMS), tx.init(PARAMS), PARAMS)
    chex.assert_trees_all_close(params, optax.apply_updates(PARAMS, updates), atol=1e-6)
    np.testing.assert_allclose(loss, problem.loss(PARAMS, BATCH), rtol=1e-6)


@each_thoroughly([method for method in METHODS if not method.wraps])
def test_a_cheap_ascent_and_the_passes_that_really_run(method):
    tx, calls = method.optimizer(), collections.Counter()

    def loss(params, batch):
        jax.debug.callback(lambda: calls.update([len(batch[0])]))
        return problem.loss(params, batch)

    path, _, _ = method.train(tx, step=jax.jit(stepper(tx, loss, ascent_fraction=1 / 2)))
    assert_follows(path, test_cheap_ascent.expected(method, moving=True))
    jax.effects_barrier()
    assert (calls[8], calls[4]) == test_cheap_ascent.EVALUATIONS.get(method.name, (STEPS, STEPS))


def test_an_ascent_that_is_larger_than_a_microbatch_is_cut_too():
    tx, sizes = SAM.optimizer(monitor=True), set()

    def loss(params, batch):
        sizes.add(len(batch[0]))
        return problem.loss(params, batch)

    half = {"ascent_args": lambda batch: sam_optax.subbatch(batch, 1 / 2)}
    path, _, state = SAM.train(tx, step=jax.jit(stepper(tx, loss, microbatches=4, **half)))
    assert_follows(path, test_cheap_ascent.expected(SAM))
    assert sizes == {2}
    assert sam_optax.metrics(state)["gradients_per_step"] == pytest.approx(2)


@pytest.mark.parametrize(
    ("name", "fraction", "distance"),
    [
        ("sam", None, 0),
        ("sam", 0.5, RHO),
        ("gsam", 0.5, 0),
        ("looksam", 0.5, 0),
        ("late_sam", 0.5, 0),
    ],
)
def test_where_the_loss_and_aux_come_from(name, fraction, distance):
    def loss(params, batch):
        return problem.loss(params, batch), params

    tx = BY_NAME[name].optimizer()
    _, _, (value, point) = one_step(tx, loss, BATCH, has_aux=True, ascent_fraction=fraction)
    assert np.linalg.norm(flat(point) - problem.W0) == pytest.approx(distance, abs=1e-6)
    np.testing.assert_allclose(value, problem.loss(point, BATCH), rtol=1e-6)


@pytest.mark.parametrize("make_key", [jax.random.key, jax.random.PRNGKey])
def test_each_part_has_its_own_key_in_every_pass_and_its_aux_is_stacked(make_key):
    def loss(w, x, key):
        slope = jax.random.normal(key)
        return slope * w**2, (x, slope)

    tx, key = optax.chain(sam_optax.sam(0.5), optax.sgd(1.0)), make_key(0)
    args = jnp.arange(6.0), key
    w, _, (_, aux) = one_step(tx, loss, *args, params=1.0, has_aux=True, microbatches=3)
    slopes = np.array([jax.random.normal(jax.random.fold_in(key, i)) for i in range(3)])
    chex.assert_trees_all_close(aux, (np.array([[0, 3], [1, 4], [2, 5]]), slopes))
    np.testing.assert_allclose(
        w, 1 - 2 * slopes.mean() * (1 + np.sign(slopes.mean()) / 2), rtol=1e-5
    )


@pytest.mark.parametrize("make_key", [jax.random.key, jax.random.PRNGKey])
def test_arrays_of_keys_are_folded_and_labels_that_look_like_a_key_are_not(make_key):
    def loss(w, labels, keys):
        return w**2, (labels, jax.vmap(jax.random.normal)(keys))

    args = np.arange(4, dtype=np.uint32), jax.random.split(make_key(0), 3)
    _, _, (_, (labels, noise)) = one_step(
        SGD, loss, *args, params=1.0, has_aux=True, microbatches=2
    )
    assert labels.tolist() == [[0, 2], [1, 3]]
    assert len(np.unique(noise)) == 6


def test_a_loss_is_traced_once_so_every_pass_is_of_the_same_function():
    keys = iter(range(1, 9))
    tx = optax.chain(sam_optax.looksam(0.5), optax.sgd(1.0))
    assert one_step(tx, lambda w: next(keys) * w**2, params=1.0)[0] == -2
    assert next(keys) == 2


@pytest.mark.parametrize("fraction", [None, 0.5])
def test_an_optimiser_that_wants_the_loss_gets_it(fraction):
    by_value = optax.GradientTransformationExtraArgs(
        optax.init_empty_state,
        lambda u, state, _, *, value, **__: (optax.tree.scale(value, u), state),
    )
    moves = [
        flat(one_step(SAM.optimizer(base), problem.loss, BATCH, ascent_fraction=fraction)[0])
        - problem.W0
        for base in (optax.sgd(0.1), optax.chain(optax.sgd(0.1), by_value))
    ]
    np.testing.assert_allclose(moves[1], problem.loss(PARAMS, BATCH) * moves[0], atol=1e-6)


@pytest.mark.parametrize("method", [optax.identity(), sam_optax.sam(0.01)], ids=["plain", "sam"])
def test_a_line_search_gets_what_it_needs(method):
    params, _, loss = one_step(optax.chain(method, optax.lbfgs()), problem.loss, BATCH)
    assert problem.loss(params, BATCH) < 0.8 * loss


def test_static_refresh_goes_to_the_method():
    tx = LOOKSAM.optimizer(k=100)
    steps = [jax.jit(stepper(tx, refresh=t % 3 == 0)) for t in range(3)] * 3
    path, _, _ = LOOKSAM.train(tx, step=lambda *args: steps.pop(0)(*args))
    assert_follows(path, LOOKSAM.expected())


def test_dtypes_are_kept_and_integers_stay():
    params = {"w": jnp.ones(2, jnp.bfloat16), "n": jnp.arange(2), "key": jax.random.key(0)}
    tx = optax.chain(sam_optax.sam(0.5), optax.sgd(1.0))
    new, _, _ = one_step(
        tx, lambda p, x: jnp.sum(p["w"] ** 2 * p["n"]), np.ones(4), params=params, microbatches=2
    )
    chex.assert_trees_all_equal(new, {**params, "w": jnp.array([1, -2], jnp.bfloat16)}, strict=True)


def test_lookahead_is_sam_at_the_fast_weights():
    tx = SAM.optimizer(optax.lookahead(optax.sgd(0.1), sync_period=2, slow_step_size=0.5))
    params, _, _ = one_step(
        tx, problem.loss, BATCH, params=optax.LookaheadParams.init_synced(PARAMS)
    )
    u = SAM.reference(RHO)(problem.W0, problem.numpy_grad_fns()[0])
    np.testing.assert_allclose(flat(params), [*(problem.W0 - 0.1 * u), *problem.W0], atol=1e-6)


@pytest.mark.devices
@pytest.mark.parametrize(
    "mapping", [layouts.under_shard_map, layouts.under_pmap, layouts.under_vmap]
)
@each([LOOKSAM, MOMENTUM_SAM])
def test_axis_name_gives_m_sharpness(method, mapping):
    tx = method.optimizer(axis_name="data")
    path, _, _ = method.train(tx, step=mapping(stepper(tx, axis_name="data", microbatches=2)))
    assert_follows(path, method.expected(shards=4), shards=4)


@pytest.mark.devices
def test_axis_name_averages_for_a_plain_optimiser():
    tx = problem.base_optimizer()
    path, _, _ = SAM.train(tx, step=layouts.under_shard_map(stepper(tx, axis_name="data")))
    plain = reference.train(reference.plain(), problem.W0, problem.numpy_grad_fns())
    np.testing.assert_allclose(path, plain, atol=2e-5)


@pytest.mark.devices
@pytest.mark.parametrize(
    ("on_method", "on_step", "loss", "message"),
    [
        (None, "data", problem.loss, "Give it to the method too"),
        ("data", None, problem.loss, "already summed"),
        ("data", "data", lambda *x: jax.lax.pmean(problem.loss(*x), "data"), "Remove any psum"),
    ],
)
def test_a_slip_with_axis_name_is_refused(on_method, on_step, loss, message):
    tx = SAM.optimizer(axis_name=on_method)
    with pytest.raises(ValueError, match=message):
        SAM.train(tx, step=layouts.under_shard_map(stepper(tx, loss, axis_name=on_step)))


@pytest.mark.devices
@pytest.mark.parametrize("mapping", [layouts.under_shard_map, layouts.under_pmap])
def test_a_line_search_over_weighted_shards_is_that_of_the_whole_batch(mapping):
    tx, weighted = optax.lbfgs(), {"microbatch_weight": lambda part: (part[0][:, 0] < 9).sum()}
    expected, _, _ = SAM.train(tx, step=jax.jit(stepper(tx)))
    path, _, _ = SAM.train(tx, step=mapping(stepper(tx, axis_name="data", **weighted)))
    np.testing.assert_allclose(path[:3], expected[:3], atol=1e-4)


@pytest.mark.devices
def test_frozen_leaves_beside_weighted_shards():
    tx = SAM.optimizer(axis_name="data", frozen={"dense": True, "norm": False})
    paths = [
        SAM.train(tx, step=layouts.under_shard_map(stepper(tx, axis_name="data", **keywords)))[0]
        for keywords in ({}, {"microbatch_weight": lambda part: (part[0][:, 0] < 9).sum()})
    ]
    np.testing.assert_allclose(*paths, atol=1e-6)


@pytest.mark.devices
def test_the_parts_of_an_ascent_stay_split_on_an_explicit_mesh():
    mesh, sizes = layouts.make_mesh(jax.sharding.AxisType.Explicit, data=4), set()

    def loss(w, x):
        sizes.add(len(x))
        return jnp.mean(x * w**2)

    with jax.set_mesh(mesh):
        x = layouts.place(np.ones(128, np.float32), mesh, jax.P("data"))
        tx, keywords = SAM.optimizer(), {"microbatches": 16, "ascent_fraction": 0.1}
        jax.eval_shape(stepper(tx, loss, **keywords), 1.0, tx.init(1.0), x)
    assert sizes == {8, 4}


# fmt: off
TOLD = {
    "clipping first": ({"tx": optax.chain(optax.clip(1.0), SAM.optimizer()), "ascent_fraction": 0.5}, sam_optax.SetupError, "clipped before"),
    "a guard around": ({"tx": optax.apply_if_finite(SAM.optimizer(), 5), "ascent_fraction": 0.5}, sam_optax.SetupError, "Put it after"),
    "a closure": ({"loss": lambda p, batch: problem.loss(PARAMS, batch)}, sam_optax.SetupError, "`loss_fn` does not use"),
    "a closure, in parts": ({"loss": lambda p, batch: problem.loss(PARAMS, batch), "microbatches": 2}, sam_optax.SetupError, "`loss_fn`"),
    "a misspelling": ({"micro_batches": 2}, TypeError, "mean `microbatches`"),
    "no ascent to cheapen": ({"tx": MOMENTUM_SAM.optimizer(), "ascent_fraction": 0.5}, TypeError, "no ascent"),
    "an uneven cut": ({"microbatches": 3}, ValueError, "must divide the batch's 8"),
    "no parts": ({"microbatches": 0}, ValueError, "`microbatches`"),
    "a weight for each example": ({"microbatches": 2, "microbatch_weight": lambda part: part[0]}, ValueError, "one number"),
    "both spellings": ({"ascent_fraction": 0.5, "ascent_args": lambda b: b}, TypeError, "not both"),
    "sixteen for a sixteenth": ({"ascent_fraction": 16}, ValueError, "1 / 16"),
    "unannounced aux": ({"loss": lambda *x: (problem.loss(*x), 0)}, TypeError, "`has_aux=True`"),
    "a keyword of the loss": ({"loss": lambda p, batch, scale=1: 0.0, "scale": 2}, TypeError, "would not get"),
    "a keyword for **kwargs": ({"loss": lambda p, batch, **kwargs: problem.loss(p, batch), "scale": 2}, TypeError, "uses `scale`"),
    "a keyword for a bare optimiser": ({"tx": optax.scale(-0.1), "rho": 2}, TypeError, "uses `rho`"),
    "twice the batch": ({"ascent_fraction": max(1 / 16, 8 / 4)}, ValueError, '"auto"'),
    "a grad_fn": ({"grad_fn": print}, TypeError, "`grad_fn` cannot be given"),
    "the loss first": ({"tx": problem.loss, "loss": SGD}, TypeError, "`tx` is a function"),
}
# fmt: on


@pytest.mark.parametrize("name", TOLD)
def test_a_slip_is_told(name):
    keywords, kind, message = TOLD[name]
    keywords = {"tx": SAM.optimizer(), "loss": problem.loss, **keywords}
    tx, loss, state = keywords.pop("tx"), keywords.pop("loss"), SAM.optimizer().init(PARAMS)
    state = tx.init(PARAMS) if hasattr(tx, "init") else state
    with pytest.raises(kind, match=message):
        jax.eval_shape(stepper(tx, loss, **keywords), PARAMS, state, BATCH)


def test_a_batch_of_graphs_is_sent_to_ascent_args():
    graphs = {"nodes": np.ones((9, 2)), "edges": np.ones(20), "n_node": np.array([4, 5])}
    with pytest.raises(ValueError, match="`ascent_args`"):
        one_step(SAM.optimizer(), problem.loss, graphs, ascent_fraction=0.5)


@pytest.mark.devices
def test_parts_that_an_explicit_mesh_cannot_share_are_refused():
    mesh, tx = layouts.make_mesh(jax.sharding.AxisType.Explicit, data=4), SAM.optimizer()
    with jax.set_mesh(mesh), pytest.raises(ValueError, match=r"4 devices.*divides 2"):
        jax.eval_shape(
            stepper(tx, microbatches=4),
            PARAMS,
            tx.init(PARAMS),
            layouts.place(BATCH, mesh, jax.P("data")),
        )


def apart(params, x, y):
    return problem.loss(params, (x, y))


@pytest.mark.parametrize("microbatches", [None, 2, 8])
def test_x_and_y_apart_are_cut_together(microbatches):
    tx = SAM.optimizer()
    cuts = {"ascent_fraction": 1 / 2, "microbatches": microbatches}
    step = jax.jit(lambda w, state, batch: sam_optax.step(tx, apart, w, state, *batch, **cuts)[:2])
    assert_follows(SAM.train(tx, step=step)[0], test_cheap_ascent.expected(SAM, moving=True))


@pytest.mark.devices
@pytest.mark.parametrize("mapping", [layouts.under_shard_map, layouts.under_pmap])
def test_x_and_y_apart_on_each_shard(mapping):
    tx, cuts = SAM.optimizer(axis_name="data"), {"ascent_fraction": 1 / 2, "axis_name": "data"}
    step = mapping(lambda w, state, batch: sam_optax.step(tx, apart, w, state, *batch, **cuts)[:2])
    assert_follows(SAM.train(tx, step=step)[0], test_cheap_ascent.expected(SAM, 4, True), shards=4)


@pytest.mark.parametrize(
    "wrap", [lambda x: x, lambda x: {"norm": {"mean": x}}], ids=["bare", "tree"]
)
def test_statistics_as_long_as_the_batch_are_not_cut_and_keep_their_shape(wrap):
    def loss(params, x, statistics, y):
        (mean,) = jax.tree.leaves(statistics)
        return apart(params, x - mean, y), (wrap(0.9 * mean + 0.1 * x.mean(0)), x[:, 0])

    (x, y), mean = BATCH, np.linspace(0, 1, 8)
    cuts = {"ascent_fraction": 1 / 2, "microbatches": 2, "has_aux": True}
    new, _, (_, (statistics, rows)) = one_step(SAM.optimizer(SGD), loss, x, wrap(mean), y, **cuts)
    whole, part = (problem.numpy_grad_fn(x[::n] - mean, y[::n]) for n in (1, 2))
    g_s = whole(problem.W0 + RHO * reference.dual(part(problem.W0)))
    np.testing.assert_allclose(flat(new), problem.W0 - 0.1 * g_s, atol=1e-6)
    chex.assert_trees_all_close(statistics, wrap(0.9 * mean + 0.1 * x.mean(0)), atol=1e-6)
    assert rows.shape == (2, 4)


def test_statistics_among_other_variables_keep_their_shape():
    def loss(w, x, variables):
        return w**2, {"batch_stats": {"mean": variables["batch_stats"]["mean"] + x.mean(0)}}

    variables = {"batch_stats": {"mean": jnp.ones(3)}, "constants": {"table": jnp.ones(5)}}
    x = np.arange(12.0).reshape(4, 3)
    _, _, (_, new) = one_step(SGD, loss, x, variables, params=1.0, has_aux=True, microbatches=2)
    chex.assert_trees_all_close(new, {"batch_stats": {"mean": 1 + x.mean(0)}})


def test_finding_the_batch_and_the_keywords_leaks_no_tracer():
    tx = SAM.optimizer(optax.chain(SGD, optax.contrib.reduce_on_plateau()))
    with jax.checking_leaks():
        jax.eval_shape(
            lambda w, *batch: sam_optax.step(tx, apart, w, tx.init(w), *batch, ascent_fraction=0.5),
            problem.params(),
            *BATCH,
        )


def test_a_part_of_padding_has_no_say_in_the_statistics():
    def loss(w, x, statistics):
        return w**2, {"mean": x.mean(0)}

    x = np.float32([[1, 2, 3], [0, 0, 0], [3, 4, 5], [0, 0, 0]])
    cuts = {"microbatches": 2, "microbatch_weight": lambda x: (x != 0).sum(), "has_aux": True}
    _, _, (_, new) = one_step(SGD, loss, x, {"mean": jnp.ones(3)}, params=1.0, **cuts)
    np.testing.assert_array_equal(new["mean"], [2, 3, 4])


def test_an_argument_that_may_or_may_not_hold_examples_is_refused():
    def loss(params, x, y, labels, weights):
        return apart(params, x * weights[labels][:, None], y)

    with pytest.raises(ValueError, match=r"cannot tell whether to cut `args\[3\]` with.*partial"):
        one_step(SAM.optimizer(), loss, *BATCH, np.arange(8), jnp.ones(8), microbatches=2)


def test_a_weight_that_does_not_take_both_x_and_y_is_refused():
    with pytest.raises(TypeError, match="lambda x, y"):
        one_step(SGD, apart, *BATCH, microbatches=2, microbatch_weight=lambda part: part.sum())


@pytest.mark.parametrize("k", [1, 2])
def test_targets_in_the_odd_rows_do_not_hide_from_the_ascent(k):
    def loss(w, mask):
        return jnp.sum(mask * w**2) / mask.sum()

    def step(carry, _):
        return sam_optax.step(tx, loss, *carry, np.arange(8) % 2, ascent_fraction=1 / 2)[:2], None

    tx = optax.chain(sam_optax.looksam(RHO, k=k), optax.sgd(0.0))
    (_, state), _ = jax.lax.scan(step, (1.0, tx.init(1.0)), length=40)
    assert state[0].num_second_grads == sum(map(problem.first_row, range(0, 40, k))) > 4


def in_plain_jax(tx, loss, x):
    return one_step(tx, loss, x, params={"w": 1.0}, ascent_fraction="auto")[0]["w"]


def in_linen(tx, loss, x):
    state = sam_optax.linen.TrainState.create(apply_fn=None, params={"w": 1.0}, tx=tx)
    return jax.jit(lambda s: s.take_step(loss, x, ascent_fraction="auto"))(state)[0].params["w"]


def in_nnx(tx, loss, x):
    model, optimizer = test_nnx.create(tx, test_nnx.Weights(w=1.0))
    sam_optax.nnx.step(
        model, optimizer, lambda m, x: loss({"w": m.w[...]}, x), x, ascent_fraction="auto"
    )
    return model.w[...]


@pytest.mark.parametrize("step", [in_plain_jax, in_linen, in_nnx])
@pytest.mark.parametrize(
    ("examples", "monitor", "sizes"),
    [(4, False, {4}), (16, False, {8, 16}), (16, True, {16}), (256, True, {16, 256})],
)
def test_auto_takes_a_part_only_where_that_is_cheaper(step, examples, monitor, sizes):
    def loss(params, x):
        seen.add(len(x))
        return jnp.mean(x * params["w"] ** 2)

    seen, tx = set(), optax.chain(sam_optax.sam(0.5, monitor=monitor), optax.sgd(1.0))
    assert step(tx, loss, jnp.ones(examples)) == pytest.approx(-2)
    assert seen == sizes


@pytest.mark.parametrize("step", [in_plain_jax, in_linen, in_nnx])
def test_auto_takes_no_part_for_a_method_that_needs_the_whole_gradient(step):
    def loss(params, x):
        return jnp.mean(x * params["w"] ** 2)

    # The first of each sixteen rows would climb the other way.
    x = np.where(np.arange(128) % 16, 17 / 15, -1)
    tx = optax.chain(sam_optax.gradient_norm_penalty(0.5, alpha=1.0), optax.sgd(1.0))
    assert step(tx, loss, x) == pytest.approx(-2)


@pytest.mark.parametrize("cuts", [{"ascent_fraction": 1 / 4}, {"ascent_args": lambda x: x[:2]}])
def test_a_cheap_ascent_costs_its_share_of_the_rows(cuts):
    tx, loss = SAM.optimizer(monitor=True), jax.checkpoint(lambda w, x: jnp.mean(x * w**2))
    state = one_step(tx, loss, jnp.ones(8), params=1.0, microbatches=2, **cuts)[1]
    assert sam_optax.metrics(state)["gradients_per_step"] == 1 + 2 / 4


def test_an_optimiser_that_wants_the_gradient_gets_it_beside_a_cheap_ascent():
    by_grad = optax.GradientTransformationExtraArgs(
        optax.init_empty_state, lambda u, state, _, *, grad, **__: (grad, state)
    )
    new = one_step(SAM.optimizer(by_grad), problem.loss, BATCH, ascent_fraction=0.5)[0]
    np.testing.assert_allclose(
        flat(new) - problem.W0, problem.numpy_grad_fn(*BATCH)(problem.W0), atol=1e-5
    )


def test_a_batch_that_is_closed_over_cannot_be_cut():
    with pytest.raises(TypeError, match="no batch to cut"):
        one_step(SAM.optimizer(), lambda p: problem.loss(p, BATCH), ascent_fraction=0.5)
