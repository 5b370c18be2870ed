"""SAM inside the loss, differentiated in the ways that trainers do it."""

import dataclasses
import functools
import inspect

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import PartitionSpec as P

import sam_optax
from sam_optax import sharpness_aware, subbatch
from tests import problem, reference
from tests.family import NORM_LAYER
from tests.problem import W0, flat

RHO, BATCH = 0.3, problem.batch(0)
numpy_grad = problem.numpy_grad_fn(*BATCH)
half = functools.partial(subbatch, fraction=0.5)
sharp = sharpness_aware(problem.loss, RHO)


def sam_gradient(grad_fn=numpy_grad, perturbed=1.0):
    return grad_fn(W0 + RHO * reference.dual(perturbed * grad_fn(W0)))


def mean_over(parts):
    return np.mean([sam_gradient(f) for f in problem.numpy_grad_fns(parts)[0]], axis=0)


def assert_is(grads, wanted, unlike=None):
    np.testing.assert_allclose(flat(grads), wanted, atol=1e-5, equal_nan=False)
    assert abs(wanted - (numpy_grad(W0) if unlike is None else unlike)).max() > 1e-2


def flops(function, *args):
    return jax.jit(function).lower(*args).compile().cost_analysis()["flops"]


def closing_over(params, batch):
    return sharpness_aware(lambda p: problem.loss(p, batch), RHO)(params)


@pytest.mark.parametrize("loss", [sharp, closing_over], ids=["argument", "closure"])
@pytest.mark.parametrize(
    "differentiate",
    [
        jax.value_and_grad,
        lambda f: jax.jit(jax.value_and_grad(f)),
        lambda f: jax.value_and_grad(jax.jit(f)),
        lambda f: jax.jit(jax.value_and_grad(jax.checkpoint(f))),
    ],
    ids=["eager", "jit outside", "jit inside", "checkpoint"],
)
def test_the_value_is_at_w_and_the_gradient_at_the_top(differentiate, loss):
    with jax.checking_leaks():
        value, grads = differentiate(loss)(problem.params(), BATCH)
    np.testing.assert_allclose(value, problem.loss(problem.params(), BATCH), rtol=1e-6)
    assert_is(grads, sam_gradient())


@pytest.mark.parametrize("loss", [sharp, closing_over], ids=["argument", "closure"])
@pytest.mark.parametrize("over", [jax.lax.map, lambda f, xs: jax.vmap(f)(xs)], ids=["scan", "vmap"])
def test_accumulation_gives_m_sharpness(over, loss):
    def total(params, parts):
        return over(lambda part: loss(params, part), parts).mean()

    parts = jax.tree.map(lambda x: x.reshape(2, 4, -1), BATCH)
    assert_is(jax.jit(jax.grad(total))(problem.params(), parts), mean_over(2), sam_gradient())


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"ascent": sam_optax.adaptive_ascent()},
        {"ascent": sam_optax.projected_ascent(2)},
        {"ascent": sam_optax.unnormalized_ascent()},
        {"mask": sam_optax.normalization_mask},
        {"frozen": {"dense": False, "norm": True}},
        {"second_order": True},
        {"ascent_args": half},
        {"ascent_args": half, "second_order": True},
    ],
    ids=lambda options: ",".join(options),
)
def test_result_and_cost_are_those_of_value_and_grad(options):
    loss, args = sharpness_aware(problem.loss, RHO, **options), (problem.params(), BATCH)
    theirs = sam_optax.value_and_grad(problem.loss, RHO, **options)
    value, grads = jax.jit(theirs)(*args)
    # A trainer may weigh the loss by any number, and that must not move the top.
    scaled = jax.jit(jax.value_and_grad(lambda *args: -8 * loss(*args)))(*args)
    np.testing.assert_allclose(scaled[0], -8 * value, rtol=1e-6)
    assert_is(flat(scaled[1]) / -8, flat(grads))
    assert flops(jax.value_and_grad(loss), *args) == pytest.approx(flops(theirs, *args), rel=0.02)
    assert flops(loss, *args) == flops(problem.loss, *args)


def test_leaves_that_are_not_differentiated_are_not_perturbed():
    def of_norm(norm, dense):
        return sharp({"dense": dense, "norm": norm}, BATCH)

    params = problem.params()
    grads = jax.jit(jax.grad(of_norm))(params["norm"], params["dense"])
    assert_is(grads, sam_gradient(perturbed=NORM_LAYER)[36:], sam_gradient()[36:])


def test_other_arguments_get_their_gradient_at_the_top():
    _, (_, of_y) = jax.jit(jax.grad(sharp, (0, 1)))(problem.params(), BATCH)
    top = problem.nested(W0 + RHO * reference.dual(numpy_grad(W0)))
    at_top, at_w = (jax.grad(problem.loss, 1)(p, BATCH)[1] for p in (top, problem.params()))
    assert_is(of_y, flat(at_top), flat(at_w))


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"ascent_args": half},
        {"second_order": True},
        {"ascent_args": half, "second_order": True},
    ],
    ids=lambda options: ",".join(options),
)
@pytest.mark.parametrize("size", [2.0**-28, 1.0], ids=["tiny", "near overflow"])
def test_a_loss_scale_protects_every_pass_in_float16(options, size):
    def loss(params, batch):
        low = jax.tree.map(lambda x: jnp.asarray(x, jnp.float16), (params, batch))
        return size * problem.loss(*low).astype(jnp.float32)

    args, scale = (problem.params(), BATCH), 2.0**28 if size < 1 else 2.0**12
    assert size == 1 or not flat(jax.jit(jax.grad(loss))(*args)).any()
    sam_loss = sharpness_aware(loss, RHO, **options)
    grads = jax.jit(jax.grad(lambda *args: scale * sam_loss(*args)))(*args)
    wanted = flat(jax.jit(sam_optax.value_and_grad(problem.loss, RHO, **options))(*args)[1])
    np.testing.assert_allclose(flat(grads) / (scale * size), wanted, atol=5e-3)
    assert abs(wanted - numpy_grad(W0)).max() > 5e-2


def test_a_small_sub_batch_does_not_overflow_at_the_batch_s_loss_scale():
    def loss(w, x):
        return ((w * x).astype(jnp.float16).astype(jnp.float32) ** 2 / 2).mean()

    sam_loss = sharpness_aware(loss, 0.5, ascent_args=lambda x: subbatch(x, 1 / 16))
    # An example's cotangent is 2¹⁴ in the batch, and would be 2¹⁸ in the mean of a sixteenth.
    assert jax.grad(lambda w: 2.0**21 * sam_loss(w, jnp.ones(128)))(1.0) == 1.5 * 2**21


@pytest.mark.parametrize("ascent_args", [None, half], ids=["whole", "cheap"])
@pytest.mark.parametrize("summed", ["first", "sum", "each"])
def test_a_trainer_may_sum_over_microbatches_and_divide_by_a_count_from_aux(summed, ascent_args):
    def loss(params, batch):
        count, mean = jnp.ones(len(batch[0])).sum(), problem.loss(params, batch)
        each = jax.vmap(lambda *row: problem.loss(params, row))(*batch)
        root = jnp.sqrt(0 * mean)  # Nothing differentiates this, whose slope is infinite.
        return count * mean, {"count": count, "sum": count * mean, "each": each, "root": root}

    def total(params, parts):
        def add(sums, part):
            first, aux = sharpness_aware(loss, RHO, has_aux=True, ascent_args=ascent_args)(
                params, part
            )
            value = first if summed == "first" else aux[summed].sum()
            return (sums[0] + value, sums[1] + aux["count"]), None

        return jnp.divide(*jax.lax.scan(add, (0.0, 0.0), parts)[0])

    def wanted(part):
        slope = problem.numpy_grad_fn(*(ascent_args or tuple)(part))(W0)
        return problem.numpy_grad_fn(*part)(W0 + RHO * reference.dual(slope))

    parts = jax.tree.map(lambda x: x.reshape(2, 4, -1), BATCH)
    with jax.checking_leaks():
        grads = jax.jit(jax.grad(total))(problem.params(), parts)
    assert_is(grads, np.mean([wanted(part) for part in zip(*parts, strict=True)], axis=0))


def test_a_penalty_in_aux_that_the_trainer_adds_shapes_both_gradients():
    def loss(params):
        return problem.loss(params, BATCH), params["norm"]

    def total(params):
        value, norm = sharpness_aware(loss, RHO, has_aux=True)(params)
        return 4 * (value + sum(x.sum() for x in norm.values()))

    grads = flat(jax.jit(jax.grad(total))(problem.params())) / 4
    assert_is(
        grads, sam_gradient(lambda w: numpy_grad(w) + NORM_LAYER), sam_gradient() + NORM_LAYER
    )


def test_a_cheap_ascent_climbs_a_penalty_that_aux_holds_for_each_example():
    def loss(params, batch):
        each = jnp.full(len(batch[0]), sum(x.sum() for x in params["norm"].values()))
        return problem.loss(params, batch), each

    def total(params):
        value, each = sharpness_aware(loss, RHO, has_aux=True, ascent_args=half)(params, BATCH)
        return 4 * (value + each.mean())

    def after_climbing(slope):
        return numpy_grad(W0 + RHO * reference.dual(slope)) + NORM_LAYER

    slope = problem.numpy_grad_fn(*half(BATCH))(W0)
    grads = flat(jax.jit(jax.grad(total))(problem.params())) / 4
    assert_is(grads, after_climbing(slope + NORM_LAYER), after_climbing(slope))


@pytest.mark.parametrize("way", ["hessian", "reverse", "hessian_eigenvalues", "sharpness"])
def test_nothing_takes_sam_s_gradient_for_that_of_the_loss(way):
    ways = {"hessian": jax.hessian, "reverse": lambda f: jax.jacrev(jax.jit(jax.grad(f)))}
    if way not in ways:
        measure = getattr(pytest.importorskip("sam_optax.analysis"), way)
        ways[way] = lambda f: functools.partial(measure, f, key=jax.random.key(0))
    loss = sharpness_aware(lambda w: jnp.arange(1.0, 9.0) @ w**2 / 2)
    with pytest.raises(ValueError, match="Measure the loss that you wrapped"):
        ways[way](lambda w: loss(w))(jnp.full(8, 1e-3))


def test_a_weight_of_zero_gives_zeros():
    grads = jax.jit(jax.grad(lambda p, weight: weight * sharp(p, BATCH)))(problem.params(), 0.0)
    assert not flat(grads).any()


@pytest.mark.parametrize("ascent_args", [None, half], ids=["whole", "cheap"])
def test_a_radius_of_zero_takes_one_gradient(ascent_args):
    passes = []

    def counted(params, batch):
        jax.debug.callback(lambda: passes.append(len(batch[0])))
        return problem.loss(params, batch)

    def late(params, step):
        rho = jnp.where(step >= 5, RHO, 0)
        return sharpness_aware(counted, rho, ascent_args=ascent_args)(params, BATCH)

    gradient = jax.jit(jax.grad(jax.jit(late)))
    np.testing.assert_allclose(flat(gradient(problem.params(), 4)), numpy_grad(W0), atol=1e-5)
    jax.effects_barrier()
    assert passes == [8]
    slope = problem.numpy_grad_fn(*(ascent_args or tuple)(BATCH))(W0)
    assert_is(gradient(problem.params(), 5), numpy_grad(W0 + RHO * reference.dual(slope)))
    jax.effects_barrier()
    assert len(passes) == 3
    off = sharpness_aware(problem.loss, 0.0, ascent_args=ascent_args)
    args = problem.params(), BATCH
    assert flops(jax.grad(off), *args) == flops(jax.grad(problem.loss), *args)


@pytest.mark.parametrize("second_order", [False, True])
@pytest.mark.parametrize(
    "way",
    [sam_optax.value_and_grad, lambda *a, **k: jax.value_and_grad(sharpness_aware(*a, **k))],
    ids=["value_and_grad", "sharpness_aware"],
)
def test_a_sub_batch_without_targets_leaves_the_step_unperturbed(way, second_order):
    def loss(params, batch):
        x, y, counts = batch
        each = jax.vmap(lambda *row: problem.loss(params, row))(x, y)
        return each @ counts / counts.sum()

    function = jax.jit(way(loss, RHO, ascent_args=half, second_order=second_order))
    value, grads = function(problem.params(), (*BATCH, np.arange(8.0) % 2))
    odd = BATCH[0][1::2], BATCH[1][1::2]
    np.testing.assert_allclose(value, problem.loss(problem.params(), odd), rtol=1e-6)
    np.testing.assert_allclose(flat(grads), problem.numpy_grad_fn(*odd)(W0), atol=1e-5)
    assert np.isnan(flat(function(problem.params(), (*BATCH, np.zeros(8)))[1])).any()


@jax.tree_util.register_dataclass
@dataclasses.dataclass
class Output:
    total: jax.Array
    notes: dict


def test_the_result_may_be_a_container_and_the_arguments_anything():
    def loss(params, batch, *, name, training):
        assert training is True
        notes = {"name": name, "count": 8, "bias": params["norm"]["bias"], "root": jnp.sqrt(0.0)}
        return Output(params["act"](problem.loss(params, batch)) * params["factor"], notes)

    wrapped = sharpness_aware(loss, RHO)
    assert inspect.signature(wrapped) == inspect.signature(loss)

    def total(params):
        output = wrapped(params | {"act": abs, "factor": 1.0}, BATCH, name="a", training=True)
        assert (output.notes.pop("name"), output.notes.pop("count")) == ("a", 8)
        return output.total, output.notes

    grads, notes = jax.jit(jax.grad(total, has_aux=True))(problem.params())
    assert_is(grads, sam_gradient())
    np.testing.assert_array_equal(notes["bias"], problem.params()["norm"]["bias"])


def test_a_cheap_ascent_finds_a_batch_that_comes_by_keyword():
    loss = sharpness_aware(problem.loss, RHO, ascent_args=half)
    grads = jax.jit(jax.grad(lambda p: loss(p, batch=BATCH)))(problem.params())
    slope = problem.numpy_grad_fn(*half(BATCH))(W0)
    assert_is(grads, numpy_grad(W0 + RHO * reference.dual(slope)), sam_gradient())


def test_the_weights_may_come_by_keyword():
    grads = jax.jit(jax.grad(lambda p: sharp(batch=BATCH, params=p)))(problem.params())
    assert_is(grads, sam_gradient())
    with pytest.raises(TypeError, match="first positional argument"):
        jax.grad(lambda w: sharpness_aware(lambda *, w: w**2)(w=w))(1.0)


def test_complex_gradients_follow_the_convention_of_jax():
    def loss(z):
        return jnp.sum(jnp.array([1.0, 3.0]) * (z.real - 1) ** 2 + z.real * z.imag**2)

    z = jnp.array([0.5 + 2j, -1 + 0.3j])
    wanted = sam_optax.value_and_grad(loss, RHO)(z)[1].conj()
    assert_is(jax.grad(sharpness_aware(loss, RHO))(z), flat(wanted), flat(jax.grad(loss)(z)))


@pytest.mark.devices
@pytest.mark.parametrize("axis_name", [None, "data"])
@pytest.mark.parametrize("is_traced", [False, True])
def test_under_shard_map_the_trainer_still_averages(is_traced, axis_name):
    mesh = jax.sharding.Mesh(jax.devices()[:4], ["data"])

    @functools.partial(jax.shard_map, mesh=mesh, in_specs=(P(), P("data")), out_specs=P())
    def gradient(params, batch):
        rho = jnp.where(True, RHO, 0) if is_traced else RHO
        loss = sharpness_aware(problem.loss, rho, axis_name=axis_name)
        return jax.grad(lambda p: jax.lax.pmean(loss(p, batch), "data"))(params)

    grads = jax.jit(gradient)(problem.params(), BATCH)
    assert_is(grads, mean_over(4) if axis_name else sam_gradient())


@pytest.mark.devices
@pytest.mark.parametrize("axis_name", [None, "data"])
def test_under_shard_map_the_ascent_may_wait_for_the_trainer_s_weights(axis_name):
    def loss(params, batch):
        low = jax.tree.map(lambda x: jnp.asarray(x, jnp.float16), (params, batch))
        return 2 * problem.loss(*low).astype(jnp.float32), jnp.ones_like(batch[0][:, 0]).sum()

    sam_loss = sharpness_aware(loss, RHO, has_aux=True, axis_name=axis_name, ascent_args=tuple)
    mesh = jax.sharding.Mesh(jax.devices()[:4], ["data"])

    @functools.partial(jax.shard_map, mesh=mesh, in_specs=(P(), P("data")), out_specs=P())
    def gradient(params, batch):
        return jax.grad(lambda p: jnp.divide(*jax.lax.psum(sam_loss(p, batch), "data")))(params)

    grads = flat(jax.jit(gradient)(problem.params(), BATCH))
    np.testing.assert_allclose(grads, mean_over(4) if axis_name else sam_gradient(), atol=5e-3)


@pytest.mark.devices
def test_under_pmap_it_is_m_sharpness():
    def gradient(params, batch):
        return jax.lax.pmean(jax.grad(sharp)(params, batch), "data")

    parts = jax.tree.map(lambda x: x.reshape(4, 2, -1), BATCH)
    grads = jax.pmap(gradient, "data", in_axes=(None, 0), out_axes=None)(problem.params(), parts)
    assert_is(grads, mean_over(4), sam_gradient())


@pytest.mark.devices
@pytest.mark.parametrize("kind", ["Auto", "Explicit"])
def test_split_weights_keep_their_sharding(kind):
    mesh = jax.make_mesh((4,), ("data",), (getattr(jax.sharding.AxisType, kind),))
    with jax.set_mesh(mesh):
        w = jax.device_put(jnp.arange(8.0), P("data"))
        grads = jax.jit(jax.grad(sharpness_aware(lambda w: jnp.sum(w**2), RHO)))(w)
    assert grads.sharding.is_equivalent_to(w.sharding, 1)
    assert_is(grads, 2 * (flat(w) + RHO * reference.dual(flat(w))), 2 * flat(w))


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: sharpness_aware(jnp.sum, "auto"), TypeError, "a shorter run"),
        (lambda: sharpness_aware(0.05), TypeError, "must be the loss"),
        (lambda: sharpness_aware(jnp.sum, lambda t: 0.1), TypeError, "pass its value"),
        (lambda: jax.jit(sharpness_aware(lambda w: (w, w)))(1.0), TypeError, "has_aux=True"),
        (
            lambda: jax.jacrev(sharpness_aware(jnp.square))(jnp.ones(2)),
            TypeError,
            r"one real floating-point number, but is float32\[2\]",
        ),
        (
            lambda: jax.grad(sharpness_aware(jnp.sum, ascent=sam_optax.smoothed_ascent()))(1.0),
            ValueError,
            "keeps state",
        ),
        (
            lambda: jax.grad(sharpness_aware(lambda x, w: x * w), 1)(1.0, 2.0),
            sam_optax.SetupError,
            "Put the weights first",
        ),
        (
            lambda: jax.jit(jax.grad(lambda w: sharpness_aware(lambda _: w**2)(w)))(1.0),
            sam_optax.SetupError,
            "does not use",
        ),
    ],
)
def test_mistakes_are_named(call, error, message):
    with pytest.raises(error, match=message):
        call()
