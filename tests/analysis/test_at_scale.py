"""What a real model needs: few vectors, no second compilation, shards and frozen weights."""

import gc
import weakref
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from sam_optax import analysis
from sam_optax.analysis import _objective
from tests.analysis.problems import (
    BATCHES,
    KEY,
    ORIGIN,
    PARAMS,
    SIZE,
    X,
    Y,
    batch_loss,
    dense_hessian,
    flat,
    whole_loss,
)
from tests.analysis.test_analysis_inputs import MEASURES, every_measure

top = partial(analysis.hessian_eigenvalues, key=KEY, k=1)


@pytest.mark.parametrize(
    ("measure", "most"),
    [
        (top, 11),
        (partial(top, k=3), 17),
        (partial(analysis.hessian_density, key=KEY, probes=2, depth=20), 5),
        (partial(analysis.hessian_trace, key=KEY, probes=12), 4),
        (partial(analysis.hessian_diagonal, key=KEY, probes=12), 5),
    ],
)
def test_few_vectors_are_alive_at_once(measure, most, monkeypatch):
    curvature, counts = np.linspace(0, 1, 1009, dtype=np.float32) ** 9, []

    def counting(function):
        def counted(*args):
            result = function(*args)
            counts.append(sum(x.shape == curvature.shape for x in jax.live_arrays()))
            return result

        return counted

    monkeypatch.setattr(_objective, "dots", counting(_objective.dots))
    monkeypatch.setattr(jax, "block_until_ready", counting(jax.block_until_ready))
    gc.collect()
    measure(lambda w: jnp.sum(curvature * w**2), np.zeros_like(curvature))
    assert len(counts) > 11
    assert max(counts) - 2 <= most  # Less the parameters and the curvature.


@pytest.fixture(scope="module")
def compilations():
    events = []

    def listen(event, duration, **_):
        if event.endswith("backend_compile_duration"):
            events.append(event)

    jax.monitoring.register_event_duration_secs_listener(listen)
    return events


@every_measure
def test_a_second_call_with_a_jitted_loss_compiles_nothing(measure, compilations):
    loss = jax.jit(lambda p, b: 1.25 * batch_loss(p, b))

    def run(shift):
        params = jax.tree.map(lambda w: w + shift, PARAMS)
        measure(loss, params, batches=[(X + shift, Y)])

    before = len(compilations)
    run(0.0)
    assert len(compilations) > before
    before = len(compilations)
    run(0.1)
    assert len(compilations) == before


def test_a_jitted_loss_gets_each_call_s_own_fixed_leaves_and_keeps_none_alive():
    loss = jax.jit(lambda p, x: p["count"] * jnp.sum(p["base"] * x * p["w"] ** 2))
    frozen = {"base": True, "count": False, "w": False}
    for n in (1, 2):
        params = {"base": jnp.full(SIZE, n, jnp.bfloat16), "count": n, "w": ORIGIN}
        assert top(loss, params, frozen=frozen, batches=[ORIGIN + n]) == pytest.approx(2 * n**3)
    base = weakref.ref(params.pop("base"))
    gc.collect()
    assert base() is None


def _through_jit(c):
    return jax.jit(lambda w: jnp.sum(jnp.asarray(c) * w**2))


def _through_a_custom_rule(c):
    square = jax.custom_jvp(lambda w: w**2)
    square.defjvp(lambda w, t: (square(*w), 2 * c * w[0] * t[0]))
    return lambda w: jnp.sum(square(w))


@pytest.mark.parametrize(
    "make",
    [
        lambda c: lambda w: jnp.sum(c * w**2),
        lambda c: lambda w: float(c[0]) * jnp.sum(w**2),
        lambda c: lambda w: jax.pure_callback(lambda: c, ORIGIN) @ w**2,
        _through_jit,
        _through_a_custom_rule,
    ],
    ids=["array", "number", "callback", "jit", "custom rule"],
)
def test_changed_data_never_get_a_stale_answer(make):
    current = {}

    def loss(w):
        return current["loss"](w)

    for value in (1.0, 1.001, 3.0):
        current["loss"] = make(np.full(SIZE, value, np.float32))
        assert top(loss, ORIGIN) == pytest.approx(2 * value, rel=1e-5)


def test_a_measure_keeps_no_model_alive():
    def measure():
        base, w = jnp.arange(SIZE) / 7, jnp.ones(SIZE)
        top(lambda p: jnp.sum(base * p**2), w)
        return weakref.ref(base), weakref.ref(w)

    references = measure()
    gc.collect()
    assert [reference() for reference in references] == [None, None]


def test_captured_arrays_are_not_compiled_into_the_program(monkeypatch):
    def compiled(*args):
        programs.append(compile_it(*args))
        return programs[-1]

    data = np.random.default_rng(0).standard_normal((10_000, SIZE), np.float32)
    programs, compile_it = [], jax.stages.Lowered.compile
    monkeypatch.setattr(jax.stages.Lowered, "compile", compiled)
    MEASURES["trace"](lambda w: jnp.tanh(data @ w).mean(), ORIGIN)
    assert programs[0].memory_analysis().argument_size_in_bytes > data.nbytes


def test_frozen_restricts_every_measure_to_the_rest():
    frozen, block = {"bias": True, "hidden": False, "out": True}, dense_hessian()[4:24, 4:24]
    values, vectors = analysis.hessian_eigenpairs(whole_loss, PARAMS, KEY, k=2, frozen=frozen)
    np.testing.assert_allclose(values, np.linalg.eigvalsh(block)[:-3:-1], rtol=1e-4)
    assert not vectors[0]["out"].any()
    for name in ("sharpness", "trace", "density"):
        part = MEASURES[name](lambda w: whole_loss(PARAMS | {"hidden": w}), PARAMS["hidden"])
        found = MEASURES[name](whole_loss, PARAMS, frozen=frozen)
        np.testing.assert_allclose(flat(found), flat(part), rtol=1e-4, atol=1e-6)


def test_frozen_leaves_reach_the_loss_as_float32_jax_arrays():
    def loss(p, ids):
        assert p["table"].dtype == jnp.float32
        return jnp.sum(p["table"][ids] * p["w"] ** 2)

    params, frozen = {"table": np.float16([1, 5]), "w": 1.0}, {"table": True, "w": False}
    assert top(loss, params, frozen=frozen, batches=[np.int32([1])]) == pytest.approx(10)


@pytest.mark.devices
@pytest.mark.slow
@pytest.mark.parametrize("kind", ["Auto", "Explicit"])
def test_sharded_parameters_stay_sharded(kind, monkeypatch):
    def path(params):
        steps = (jax.tree.map(lambda w, t=t: w * t + t**2, params) for t in (0.5, 0.8, 1.0))
        return analysis.trajectory_surface(whole_loss, steps, points=2)

    def dots(product, vectors):
        for vector in (product, *vectors):
            assert vector[1].sharding.shard_shape((5, 4)) == (5, 2)
        return real_dots(product, vectors)

    measures = [partial(measure, batch_loss, batches=BATCHES[:1]) for measure in MEASURES.values()]
    measures += [partial(analysis.loss_surface, whole_loss, key=KEY, points=2), path]
    wanted = [flat(measure(PARAMS)) for measure in measures]
    real_dots = _objective.dots
    monkeypatch.setattr(_objective, "dots", dots)
    mesh = jax.make_mesh((2,), ("d",), axis_types=(getattr(jax.sharding.AxisType, kind),))
    with jax.set_mesh(mesh):
        params = PARAMS | {"hidden": jax.device_put(PARAMS["hidden"], jax.P(None, "d"))}
        for measure, expected in zip(measures, wanted, strict=True):
            np.testing.assert_allclose(flat(measure(params)), expected, rtol=2e-3, atol=1e-3)
