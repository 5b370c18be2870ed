import re
import runpy
import sys

import numpy as np
import pytest
from sklearn.datasets import load_digits

from sam_optax import demo


def test_sam_and_looksam_resist_noisy_labels_at_their_stated_cost(capsys):
    demo.main(["--seeds", "1"])
    printed = capsys.readouterr()
    rows = re.findall(r"^(.+?) +([\d.]+) +(\d+) +[\d.]+ +[\d.]+$", printed.out, re.MULTILINE)
    accuracy = {name: float(value) for name, value, _ in rows}

    assert {name: int(gradients) for name, _, gradients in rows} == {
        "SGD": 960,
        'SAM, "held_out"': 960 + 2 * 960 // 8,  # Two gradients of eight examples more a step.
        "SGD, weight decay": 960,
        "SGD, short run": 160,
        "SAM": 2 * 960,
        "LookSAM": 960 + 960 // 5,
    }
    for name in accuracy.keys() - {"SGD"}:
        assert accuracy[name] > max(88, accuracy["SGD"] + 8), name
    assert "epoch" in printed.err  # The progress bar.


def test_splits_are_disjoint_and_only_training_labels_are_wrong():
    images, labels = load_digits(return_X_y=True)
    truth = dict(zip(map(tuple, images / 8 - 1), labels, strict=True))
    splits = demo.load_data()

    assert sorted(tuple(x) for split in splits for x in split.images) == sorted(truth)
    wrong = [np.mean([truth[tuple(x)] for x in split.images] != split.labels) for split in splits]
    assert wrong == [pytest.approx(0.4, abs=1e-3), 0, 0]


def test_table_gives_the_mean_and_sample_standard_deviation():
    assert "92.0 ± 2.0" in demo.table({"SAM": demo.Result([90.0, 92.0, 94.0], 10, 1.0, 1.0)})


def test_no_seeds_is_refused(capsys):
    with pytest.raises(SystemExit):
        demo.main(["--seeds", "0"])
    assert "--seeds must be at least 1" in capsys.readouterr().err


@pytest.mark.parametrize("module", ["flax.linen", "sklearn.datasets", "tqdm"])
def test_a_missing_extra_says_what_to_install(module, monkeypatch):
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(ModuleNotFoundError, match=r'pip install "\.\[demo\]"'):
        runpy.run_path(demo.__file__)
