"""The accuracy benchmark's training loop, search and saved results."""

import math
from dataclasses import replace

import jax
import numpy as np
import optax
import pytest

from benchmarks.accuracy import arms, comparison, training
from benchmarks.accuracy import store as store_module
from benchmarks.accuracy.methods import METHODS, Method
from benchmarks.accuracy.store import Measurement, Store
from benchmarks.accuracy.tasks import TASKS, Task, load
from benchmarks.accuracy.training import Run
from benchmarks.common.models import MLP

TINY = Task(MLP(()), 128, 64, 3, dataset="digits", label_noise=0.4)
RUN = Run("tiny", "base", learning_rate=0.1, epochs=3)


@pytest.fixture(autouse=True)
def tiny_task(monkeypatch):
    monkeypatch.setitem(TASKS, "tiny", TINY)


def as_matrix(params):
    layer = params["params"]["Dense_0"]
    return np.vstack([layer["kernel"], layer["bias"]]).astype(np.float64)


def reference_training(run, m):
    """Softmax regression in float64: SAM on shards of `m` on every k-th step, else SGD."""
    images, labels = jax.device_get(load(TINY).train)
    x = np.hstack([images.reshape(len(labels), -1), np.ones((len(labels), 1))])

    def gradient(w, index):
        odds = np.exp(x[index] @ w)
        errors = odds / odds.sum(axis=1, keepdims=True) - np.eye(10)[labels[index]]
        return x[index].T @ errors / len(index)

    def sam_gradient(w, index):
        g = gradient(w, index)
        return gradient(w + run.rho * g / np.linalg.norm(g), index)

    w, momentum = as_matrix(training.Trainer(run).weights()), 0
    for step, index in enumerate(training.batches(run)):
        rule = gradient if step % run.k else sam_gradient
        u = np.mean([rule(w, shard) for shard in index.reshape(-1, m)], axis=0)
        momentum = 0.9 * momentum + u + 5e-4 * w
        w = w - run.learning_rate * (1 + np.cos(np.pi * step / run.steps)) / 2 * momentum
    return w


@pytest.mark.parametrize(
    ("method", "rho", "k", "m"),
    [
        ("base", 0.0, 1, 64),
        ("sam", 0.5, 1, 64),
        ("periodic-sam", 0.5, 4, 64),
        ("sam-m8", 0.5, 1, 8),
    ],
)
def test_training_matches_float64(method, rho, k, m):
    run = replace(RUN, method=method, rho=rho, k=k)
    weights, _ = training.train(run)
    np.testing.assert_allclose(as_matrix(weights), reference_training(run, m), atol=1e-5)


@pytest.mark.parametrize("method", ["base", "sam", "looksam", "late-sam"])
def test_reported_gradients_are_those_taken(method, monkeypatch):
    calls, loss = [], training.loss

    def counted(*args):
        jax.debug.callback(lambda: calls.append(None))
        return loss(*args)

    monkeypatch.setattr(training, "loss", counted)
    # A method that equals no other is compiled afresh, with the counter.
    monkeypatch.setitem(METHODS, method, replace(METHODS[method], weights=lambda _, w: w))
    run = replace(RUN, method=method, rho=0.1, k=4 if method == "looksam" else 1, stop_early=True)
    _, steps = training.train(run)
    jax.effects_barrier()
    assert arms.Outcome(run, [Measurement(steps, 0, 0, 0, 0)]).gradients() == len(calls)


@pytest.mark.thorough
@pytest.mark.parametrize("method", METHODS)
def test_every_method_takes_a_step(method, monkeypatch):
    monkeypatch.setitem(TASKS, "tiny", replace(TINY, model=MLP((4,), layer_norm=True)))
    run = replace(RUN, method=method, rho=0.1, k=4)
    trainer = training.Trainer(run)
    before = as_matrix(trainer.weights())
    trainer.step(next(training.batches(run)), run.refreshes(0))
    assert np.abs(as_matrix(trainer.weights()) - before).max() > 1e-4


def test_stopping_early_returns_the_best_validation_epoch(monkeypatch):
    scores, seen = iter([10.0, 30.0, 20.0]), []

    def scripted(task, weights, examples):
        assert examples is load(task).validation
        seen.append(weights)
        return next(scores)

    monkeypatch.setattr(training, "accuracy", scripted)
    weights, steps = training.train(replace(RUN, stop_early=True))
    assert steps == 2 * TINY.steps_per_epoch
    np.testing.assert_array_equal(as_matrix(weights), as_matrix(seen[1]))


def test_only_training_labels_are_noisy():
    noisy, clean = load(TINY), load(replace(TINY, label_noise=0.0))
    changed = [int((a.labels != b.labels).sum()) for a, b in zip(noisy, clean, strict=True)]
    assert changed == [51, 0, 0]


@pytest.mark.parametrize(
    ("peak", "found", "trials"), [(0.001, 1 / 32, 7), (1.4, math.sqrt(2), 4), (9, 8, 5)]
)
def test_search_goes_on_until_it_has_passed_the_peak(peak, found, trials):
    tried = []

    def score(value):
        tried.append(value)
        return -abs(math.log(value / peak))

    assert arms.search(score, 1.0) == pytest.approx(found)
    assert len(set(tried)) == len(tried) == trials


def test_tuning_finds_the_higher_of_two_peaks():
    class TwoPeaks:
        def measure(self, run):
            octaves = math.log2(run.learning_rate / TINY.learning_rate)
            return Measurement(0, 0, max(70 - abs(octaves - 2), 80 - 4 * abs(octaves + 5)), 0, 0)

    found = arms.tune(TwoPeaks(), "tiny", arms.BASE)
    assert found.learning_rate == pytest.approx(TINY.learning_rate / 32, rel=0.01)


def test_search_stays_below_its_limit():
    assert 2 < arms.search(lambda value: value, 1.0, limit=4) < 4


def test_a_table_is_tuned_without_the_test_set_and_resumes(tmp_path, monkeypatch):
    table = comparison.tables(Store(tmp_path), ["tiny"], [arms.SAM])
    path = tmp_path / "tiny.csv"
    rows = np.genfromtxt(path, delimiter=",", names=True)
    trials, finals = rows[: -len(arms.SEEDS)], rows[-len(arms.SEEDS) :]
    assert np.isnan(trials["test"]).all()
    assert tuple(finals["seed"]) == arms.SEEDS
    assert set(finals["rho"]) <= set(
        trials["rho"][trials["validation"] == trials["validation"].max()]
    )
    assert f"| {finals['test'].mean():.1f} ± {finals['test'].std(ddof=1):.1f} | 12 |" in table

    path.write_text("".join(path.read_text().splitlines(keepends=True)[:-1]))
    trained = []
    monkeypatch.setattr(
        store_module, "train", lambda run: trained.append(run) or training.train(run)
    )
    assert comparison.tables(Store(tmp_path), ["tiny"], [arms.SAM]) == table
    assert [run.seed for run in trained] == [arms.SEEDS[-1]]


def test_a_diverged_run_is_recorded(tmp_path, monkeypatch):
    monkeypatch.setitem(METHODS, "diverges", Method(lambda *_: optax.chain(optax.scale(math.inf))))
    measurement = Store(tmp_path).measure(replace(RUN, method="diverges", seed=1))
    assert measurement.test < 20
    assert math.isnan(measurement.sharpness)


def test_a_cut_line_of_results_is_named(tmp_path):
    (tmp_path / "tiny.csv").write_text("header\ntiny,base,0.1\n")
    with pytest.raises(ValueError, match=r"Line 2 of .*tiny\.csv is incomplete"):
        Store(tmp_path).measure(RUN)


def test_a_read_only_store_trains_nothing(tmp_path):
    with pytest.raises(LookupError, match="lacks Run"):
        Store(tmp_path, read_only=True).measure(RUN)
