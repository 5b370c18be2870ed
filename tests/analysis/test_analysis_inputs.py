"""What every measure shares: streaming, parameter trees, errors and progress bars."""

import subprocess
import sys
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import Mesh, NamedSharding, PartitionSpec

import sam_optax
from sam_optax import analysis
from sam_optax.analysis import _objective
from tests.analysis.problems import (
    BATCHES,
    KEY,
    ORIGIN,
    PARAMS,
    SIZE,
    W,
    X,
    Y,
    batch_loss,
    dense_hessian,
    reference_loss,
    whole_loss,
)

MEASURES = {
    "sharpness": partial(analysis.sharpness, steps=2, restarts=1),
    "eigenvalues": partial(analysis.hessian_eigenvalues, key=KEY),
    "trace": partial(analysis.hessian_trace, key=KEY, probes=2),
    "density": partial(analysis.hessian_density, key=KEY, probes=1, depth=5),
    "surface": partial(analysis.loss_surface, directions=[PARAMS, PARAMS], points=2),
    "layers": partial(analysis.layer_traces, key=KEY, probes=2),
    "diagonal": partial(analysis.hessian_diagonal, key=KEY, probes=2),
    "line": partial(analysis.loss_line, end=PARAMS, points=2),
}
every_measure = pytest.mark.parametrize("measure", MEASURES.values(), ids=MEASURES)


def mean_loss(loss_fn, **options):
    return analysis.loss_line(loss_fn, PARAMS, PARAMS, points=2, **options).loss[0]


@every_measure
def test_common_mistakes(measure):
    with pytest.raises(TypeError, match="one-shot iterator"):
        measure(batch_loss, PARAMS, batches=(batch for batch in BATCHES))
    with pytest.raises(TypeError, match=r"batches=\[batch\]"):
        measure(batch_loss, PARAMS, batches={"x": X, "y": Y})
    with pytest.raises(ValueError, match="`batches` is empty"):
        measure(batch_loss, PARAMS, batches=[])
    with pytest.raises(TypeError, match=r"scalar, got float32 of shape \(4,\)"):
        measure(lambda p: p["bias"], PARAMS)
    with pytest.raises(TypeError, match="With no `batches`"):
        measure(batch_loss, PARAMS)
    with pytest.raises(TypeError, match="returns bfloat16"):
        measure(lambda p: whole_loss(p).astype(jnp.bfloat16), PARAMS)
    with pytest.raises(TypeError, match="scalar, got a tuple"):
        measure(lambda p: (whole_loss(p), {}), PARAMS)
    with pytest.raises(ValueError, match=r"loss is not finite \(inf\) at the given"):
        measure(lambda p: p["bias"][0] + jnp.inf, PARAMS)
    with pytest.raises(TypeError, match=r"outside jax\.jit"):
        jax.jit(partial(measure, whole_loss))(PARAMS)


@pytest.mark.parametrize(
    ("measure", "options", "message"),
    [
        ("eigenvalues", {"k": SIZE + 1}, "`k` is 33, but the Hessian of 32 parameters"),
        ("eigenvalues", {"k": 0}, "`k` must be"),
        ("eigenvalues", {"k": 2.5}, "`k` must be"),
        ("eigenvalues", {"rtol": -1}, "`rtol` must be"),
        ("trace", {"probes": 1}, "`probes` must be"),
        ("density", {"bandwidth": 0}, "`bandwidth` must be"),
        ("surface", {"span": np.inf}, "`span` must be"),
        ("surface", {"points": 10_000}, "The limit is 1,001"),
        ("sharpness", {"rho": np.nan}, "`rho` must be"),
        ("sharpness", {"p": 0.5}, "`p` must be"),
        ("sharpness", {"per_batch": True}, "pass `batches=`"),
        ("line", {"batch_weight": len}, "needs `batches=`"),
    ],
)
def test_bad_options(measure, options, message):
    with pytest.raises(ValueError, match=message):
        MEASURES[measure](whole_loss, PARAMS, **options)


def test_derivatives_that_are_not_finite():
    with pytest.raises(ValueError, match="its Hessian is not"):
        analysis.hessian_eigenvalues(jnp.linalg.norm, ORIGIN, KEY)
    with pytest.raises(ValueError, match="its gradient is not"):
        analysis.sharpness(lambda w: jnp.sqrt(w).sum(), ORIGIN)
    with pytest.raises(ValueError, match=r"not finite .* within `rho`"):
        analysis.sharpness(lambda w: -jnp.log(w).sum(), ORIGIN + 0.001)


def test_a_loader_that_is_empty_on_its_second_pass():
    class Loader:
        source = iter(BATCHES[:1])

        def __iter__(self):
            return self.source

    with pytest.raises(ValueError, match="same data on every pass"):
        analysis.sharpness(batch_loss, PARAMS, batches=Loader())


@pytest.mark.parametrize("name", ["sharpness", "eigenvalues", "trace", "density"])
def test_a_shuffled_loader_that_drops_its_remainder(name):
    class Loader:
        rng = np.random.default_rng(0)

        def __iter__(self):
            rows = self.rng.permutation(len(X))[:10]
            yield X[rows], Y[rows]

    with pytest.raises(ValueError, match="same data every time"):
        MEASURES[name](batch_loss, PARAMS, batches=Loader())


@pytest.mark.parametrize("name", ["sharpness", "trace", "surface"])
def test_the_loss_is_traced_once_for_each_batch_shape(name):
    traced = []

    def loss(params, batch):
        traced.append(len(batch[0]))
        return batch_loss(params, batch)

    MEASURES[name](loss, PARAMS, batches=[*BATCHES, (X[:0], Y[:0]), *BATCHES])
    assert traced == [10, 3]


def test_a_stream_is_read_a_batch_at_a_time():
    class Stream:
        def __iter__(self):
            for _ in range(20):
                assert sum(x.shape == (11, 5) for x in jax.live_arrays()) <= 2
                yield X[:11].copy(), Y[:11].copy()

    streamed = MEASURES["trace"](batch_loss, PARAMS, batches=Stream())
    single = MEASURES["trace"](batch_loss, PARAMS, batches=[(X[:11], Y[:11])])
    assert streamed == pytest.approx(single, rel=1e-5)


def test_batch_weight_counts_the_real_examples_of_padded_batches():
    def loss(params, batch):
        each = jax.vmap(batch_loss, (None, 0))(params, (X, Y))
        return (each * batch["mask"]).sum() / batch["mask"].sum()

    masks = np.float32([np.arange(23) < 20, np.arange(23) >= 20, np.zeros(23)])
    batches = [{"mask": mask, "key": np.zeros(2)} for mask in masks]
    with pytest.raises(ValueError, match=r"lengths \[2, 23\]. Pass `batch_weight=`"):
        mean_loss(loss, batches=batches)
    found = mean_loss(loss, batches=batches, batch_weight=lambda batch: batch["mask"].sum())
    assert found == pytest.approx(reference_loss(W), rel=1e-5)


@every_measure
def test_one_batch_in_place_of_several_is_told(measure):
    with pytest.warns(sam_optax.SingleBatchWarning, match=r"batches=\[\(x, y\)\]"):
        measure(lambda p, batch: whole_loss(p) + batch.mean(), PARAMS, batches=(X[:2], Y[:2]))


def test_leaves_of_every_kind():
    params = {
        "complex": np.full(4, 1 + 1j, np.complex64),
        "bfloat16": jnp.full(20, 100, jnp.bfloat16),
        "float16": np.ones((3, 1), np.float16),
        "python": 2.0,
        "empty": np.zeros((0, 3), np.float32),
        "count": np.int32([3]),
        "key": KEY,
        "function": jnp.square,
        "none": None,
    }

    def loss(p):
        return (
            p["function"](p["complex"][0].imag - 1) * p["count"][0]
            + 1.001 * jnp.sum((p["bfloat16"] - 100) ** 2)
            + 2 * (p["python"] - 2) ** 2
        )

    values, vectors = analysis.hessian_eigenpairs(loss, params, KEY)
    np.testing.assert_allclose(values, [6, 4, 2.002, 2.002, 2.002], rtol=1e-5)
    assert abs(vectors[0]["complex"][0].imag) == pytest.approx(1, rel=1e-5)
    assert vectors[0]["count"] == 0
    assert analysis.sharpness(loss, params, 0.01) == pytest.approx(3e-4, rel=1e-3)
    surface = analysis.loss_surface(loss, params, directions=vectors[:2], points=3)
    np.testing.assert_allclose(surface.loss, [[5, 2, 5], [3, 0, 3], [5, 2, 5]], atol=1e-2)


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])
def test_a_loss_that_would_round_the_steps_from_16_bit_weights_away_is_refused(dtype):
    def loss(w):
        return jnp.sum(jax.jit(lambda w: w.astype(dtype))(w).astype(jnp.float32) ** 2)

    def network(params):
        params, batch = jax.tree.map(lambda x: x.astype(dtype), (params, (X, Y)))
        return batch_loss(params, batch).astype(jnp.float32)

    with pytest.raises(TypeError, match="Compute the model in float32"):
        analysis.sharpness(loss, jnp.ones(1000, dtype))
    narrow = jax.tree.map(lambda w: jnp.asarray(w, dtype), PARAMS)
    with pytest.raises(TypeError, match="Compute the model in float32"):
        analysis.sharpness(network, narrow)
    wide = jax.tree.map(np.float32, narrow)
    assert analysis.sharpness(whole_loss, narrow) == analysis.sharpness(whole_loss, wide)


def test_a_loss_that_computes_in_bfloat16_still_has_a_hessian_and_a_line():
    def loss(w):
        return jnp.array([1.0, 2.0, 4.0]) @ w.astype(jnp.bfloat16).astype(jnp.float32) ** 2 / 2

    w = jnp.ones(3, jnp.bfloat16)
    diagonal = analysis.hessian_diagonal(loss, w, key=jax.random.key(0))
    np.testing.assert_allclose(diagonal, [1, 2, 4], rtol=1e-2)
    top = analysis.hessian_eigenvalues(loss, w, k=1, rtol=1e-2, key=jax.random.key(0))[0]
    np.testing.assert_allclose(top, 4, rtol=1e-2)
    assert analysis.loss_line(loss, w, 2 * w, points=3).loss.max() >= 14


def test_sharpness_takes_a_loss_that_casts_only_its_data_to_16_bits():
    def loss(w, x):
        return jnp.mean((x.astype(jnp.bfloat16) * w) ** 2)

    found = analysis.sharpness(loss, jnp.ones(1, jnp.bfloat16), 1e-3, batches=[jnp.ones(4)])
    assert found == pytest.approx(1.001**2 - 1, rel=1e-3)


def test_nothing_to_measure():
    with pytest.raises(ValueError, match="no floating-point entries"):
        analysis.sharpness(jnp.sum, {"count": 3, "none": None})


@pytest.mark.devices
@pytest.mark.slow
def test_sharded_parameters_and_batches():
    sharding = NamedSharding(Mesh(np.array(jax.devices()[:2]), "d"), PartitionSpec("d"))
    params = PARAMS | {"out": jax.device_put(PARAMS["out"], sharding)}
    batches = [jax.device_put((X[:20], Y[:20]), sharding), BATCHES[2]]
    values = analysis.hessian_eigenvalues(batch_loss, params, KEY, batches=batches)
    np.testing.assert_allclose(values, np.linalg.eigvalsh(dense_hessian())[::-1][:5], rtol=1e-4)


@every_measure
def test_the_progress_bar_can_be_turned_off(measure, capsys, monkeypatch):
    monkeypatch.setattr(_objective, "PROGRESS_DELAY", 0)
    measure(lambda p: p["bias"][0] ** 2, PARAMS, progress=False)
    assert capsys.readouterr().err == ""
    measure(lambda p: p["bias"][0] ** 2, PARAMS)
    assert "/s]" in capsys.readouterr().err


def test_analysis_is_not_imported_with_the_package_and_names_its_extra():
    script = (
        "import sys, sam_optax\n"
        "assert not {'sam_optax.analysis', 'matplotlib', 'tqdm'} & set(sys.modules)\n"
        "sys.modules['tqdm'] = None\n"
        "import sam_optax.analysis"
    )
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert 'needs tqdm. In a clone of sam_optax, run: pip install ".[analysis]"' in result.stderr
