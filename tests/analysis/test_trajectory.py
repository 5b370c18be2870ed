"""A path on its principal plane, against an exact SVD."""

import weakref

import numpy as np
import pytest

from sam_optax import analysis
from sam_optax.analysis import _surface
from tests.analysis.problems import (
    BATCHES,
    PARAMS,
    SIZE,
    W,
    batch_loss,
    nested,
    reference_loss,
    whole_loss,
)

WALK = (W + 0.1 * np.random.default_rng(0).normal(size=(12, SIZE)).cumsum(axis=0)).astype("f")


def test_the_plane_the_path_and_the_losses(monkeypatch):
    monkeypatch.setattr(_surface, "_NUMBERS_AT_ONCE", 60)
    surface, path, explained = analysis.trajectory_surface(
        batch_loss, map(nested, WALK), points=3, batches=BATCHES
    )
    walk = WALK.astype(np.float64)
    _, lengths, axes = np.linalg.svd(walk - walk.mean(axis=0))
    axes = axes[:2] * np.sign(axes[:2] @ (walk[-1] - walk[0]))[:, None]
    np.testing.assert_allclose(path, (walk - walk[-1]) @ axes.T, atol=1e-6)
    np.testing.assert_allclose(explained, lengths[:2] ** 2 / np.sum(lengths**2))
    wanted = [[reference_loss(walk[-1] + (x, y) @ axes) for x in surface.x] for y in surface.y]
    np.testing.assert_allclose(surface.loss, wanted, rtol=1e-5)
    assert surface.x[0] < path[:, 0].min() < path[:, 0].max() < surface.x[-1]


def test_a_generator_may_overwrite_what_it_has_yielded():
    def in_place():
        w = np.empty(SIZE, np.float32)
        for w[:] in WALK:
            yield nested(w)
        w += 1

    found, wanted = (
        analysis.trajectory_surface(whole_loss, run, points=2).surface.loss
        for run in (in_place(), map(nested, WALK))
    )
    np.testing.assert_array_equal(found, wanted)


def test_checkpoints_are_not_held_together():
    def load():
        references = []
        for w in WALK:
            assert sum(reference() is not None for reference in references) <= 2
            references.append(weakref.ref(copy := w.copy()))
            yield nested(copy)

    assert len(analysis.trajectory_surface(whole_loss, load(), points=2).path) == len(WALK)


@pytest.mark.parametrize(
    ("run", "message"),
    [
        ([], "three checkpoints or more, but got 0"),
        (WALK[:2], "three checkpoints or more, but got 2"),
        ([WALK[0]] * 3, "lie on one line"),
        ([WALK[0] + np.float32(t) * WALK[1] for t in (0, 1e-3, 3e-3, 4e-3)], "lie on one line"),
        ([*WALK[:3], WALK[3] * np.nan], "Checkpoint 3 is not finite"),
    ],
)
def test_runs_that_span_no_plane(run, message):
    with pytest.raises(ValueError, match=message):
        analysis.trajectory_surface(whole_loss, map(nested, run))


def test_checkpoints_of_two_models():
    with pytest.raises(ValueError, match="Checkpoint 1 must have the parameters' shapes"):
        analysis.trajectory_surface(whole_loss, [PARAMS, PARAMS | {"bias": W}, PARAMS])
