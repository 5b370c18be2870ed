"""The benchmark of the steered radius keeps its data apart, and its table says what it measured."""

import numpy as np
import pytest

from benchmarks.common.records import Records
from benchmarks.steering import arms, data, tables, tasks, training
from benchmarks.steering.arms import Scores


def test_held_out_labels_are_as_noisy_as_the_training_ones_and_no_example_is_shared():
    noisy, clean = (data.named("digits", 768, noise) for noise in (0.4, 0))
    wrong = [np.mean(x.labels != y.labels) for x, y in zip(noisy, clean, strict=True)]
    assert wrong == pytest.approx([0.4, 0.4, 0, 0], abs=0.07)
    images = np.concatenate([x.inputs for x in noisy])
    assert len(np.unique(images, axis=0)) == len(images)
    assert len(noisy.held_out.labels) == 256


@pytest.mark.parametrize(
    ("tuned", "is_error", "kept"),
    [([13, 14, 15], False, 0.5), ([10, 11, 12], False, None), ([5, 6, 7], True, -0.5)],
)
def test_only_a_gain_that_is_clear_of_the_spread_counts(tuned, is_error, kept):
    plain = np.array([9.0, 10, 11])
    assert (
        tables.gain_kept(Scores(plain, plain, np.array(tuned), plain, plain + 2, is_error)) == kept
    )


@pytest.mark.slow
def test_the_recommended_call_resists_wrong_labels_and_its_run_is_saved(tmp_path, monkeypatch):
    records = Records(tmp_path / "runs.json")
    plain, steered = (arms.result(records, "digits-noisy", rho, 1) for rho in (None, "held_out"))
    assert steered["last accuracy"] > plain["last accuracy"] + 15
    monkeypatch.setattr(training, "train", None)
    assert arms.result(records, "digits-noisy", "held_out", 1) == steered


def test_no_task_both_develops_and_judges():
    assert not tasks.JUDGES.keys() & tasks.DEVELOPMENT.keys()
