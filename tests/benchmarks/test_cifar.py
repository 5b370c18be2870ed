"""The CIFAR-100 recipe, on generated images whose colour gives their class."""

import dataclasses
import hashlib
import io
import json
import tarfile

import chex
import jax
import numpy as np
import optax
import pytest

import sam_optax
from benchmarks.cifar import __main__ as command
from benchmarks.cifar import arms, augment, data, runs, table, train
from benchmarks.common.records import Records

TINY = dataclasses.replace(train.SMALL, epochs=3, batch_size=24, rate=0.05)


def records(count, seed):
    rng = np.random.default_rng(seed)
    labels = rng.integers(3, size=count)
    planes = 150 * np.eye(3, dtype=int)[labels, :, None] + rng.integers(100, size=(count, 3, 1024))
    return np.column_stack([0 * labels, 33 * labels, planes.reshape(count, -1)]).astype(np.uint8)


@pytest.fixture
def folder(tmp_path):
    records(100, 0).tofile(tmp_path / "train.bin")
    records(40, 1).tofile(tmp_path / "test.bin")
    return tmp_path


def test_a_record_is_a_fine_label_and_three_planes(folder):
    record = np.zeros(3074, np.uint8)
    record[[0, 1, 2 + 1024 + 32 * 5 + 7]] = 19, 42, 255
    record.tofile(folder / "one.bin")
    images, labels = data.read(folder / "one.bin")
    assert labels.tolist() == [42]
    assert np.argwhere(images).tolist() == [[0, 5, 7, 1]]


@pytest.mark.parametrize(("method", "size"), [("sgd", 100), ("recommended", 98)])
def test_validation_images_are_never_trained_on(folder, method, size):
    splits = data.load(folder, dataclasses.replace(TINY, method=method))
    assert len(splits.train[1]) == size
    both = np.concatenate([splits.train[0], splits.validation[0]])
    np.testing.assert_array_equal(both, data.read(folder / "train.bin")[0])


@pytest.mark.parametrize("name", data.FILES)
@pytest.mark.parametrize(
    ("content", "fault"),
    [(None, "missing"), (b"", "cut"), (bytes(5000), "cut"), (b"\xff" * 3074, "not CIFAR-100")],
    ids=["missing", "empty", "cut", "another"],
)
def test_a_bad_file_is_named(folder, name, content, fault, capsys):
    (folder / name).unlink() if content is None else (folder / name).write_bytes(content)
    with pytest.raises(SystemExit):
        command.main(["--data", str(folder)])
    assert f"{folder / name} is {fault}" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--train-size 101", "has 100 images"),
        ("", "Lower --batch-size"),
        ("--epochs 0", "at least 1"),
        ("--method sgd --rho 1", "--rho is for"),
    ],
)
def test_bad_flags_are_refused(folder, flags, message, capsys):
    with pytest.raises(SystemExit):
        command.main(["--data", str(folder), *flags.split()])
    assert message in capsys.readouterr().err


def test_a_download_is_kept_only_if_its_checksum_is_right(folder, monkeypatch):
    with tarfile.open(folder / "all.tar.gz", "w:gz") as archive:
        for name in data.FILES:
            archive.add(folder / name, f"cifar-100-binary/{name}")
    content = (folder / "all.tar.gz").read_bytes()
    monkeypatch.setattr(data.urllib.request, "urlopen", lambda *_, **__: io.BytesIO(content))
    with pytest.raises(ValueError, match="wrong checksum"):
        data.download(folder / "cache")
    assert not list((folder / "cache").iterdir())
    monkeypatch.setattr(data, "MD5", hashlib.md5(content).hexdigest())
    fetched = data.download(folder / "cache") / "test.bin"
    assert fetched.read_bytes() == (folder / "test.bin").read_bytes()


def test_augmentation_shifts_flips_and_cuts_out():
    image = np.dstack([*(1 + np.indices((32, 32))), np.full((32, 32), 255)]).astype(np.uint8)
    keys = jax.random.split(jax.random.key(0), 400)
    found = np.asarray(jax.jit(augment.augment)(np.stack([image] * 400), keys))
    holes = (found == 0).all(axis=-1).sum(axis=(1, 2))
    assert np.mean(holes > 0) == pytest.approx(0.5, abs=0.08)
    assert holes.max() == 16 * 16
    pixels = np.rint(255 * (found[holes == 0] * augment.DEVIATION + augment.MEAN))
    assert set(pixels[:, 16, 16, 0] - 17) == set(range(-4, 5))
    steps = pixels[:, 16, 16, 1] - pixels[:, 16, 15, 1]
    assert set(steps) == {-1, 1}


@pytest.mark.parametrize(("name", "millions"), [("wrn-16-4", 2.77), ("wrn-28-10", 36.54)])
def test_the_wide_resnets_have_their_usual_sizes(name, millions):
    images = np.zeros((256, 32, 32, 3), np.uint8), np.zeros(256, int)
    state = jax.eval_shape(lambda: train.first_state(train.Settings(name), images))
    assert optax.tree.size(state.params) / 1e6 == pytest.approx(millions, abs=0.01)


def test_each_method_holds_its_own_state():
    def kinds(method):
        tx = train.optimizer(dataclasses.replace(TINY, method=method), 4)
        return optax.tree.get(tx.init(np.ones(2)), "radius") is not None

    assert [method for method in train.METHODS if not kinds(method)] == ["sgd"]


@pytest.mark.thorough
@pytest.mark.parametrize("method", ["looksam", "recommended"])
def test_an_interrupted_run_resumes_exactly(folder, method, monkeypatch):
    monkeypatch.setattr(train, "is_report_due", lambda *_: True)
    settings = dataclasses.replace(TINY, method=method)
    splits, kept = data.load(folder, settings), folder / "checkpoints"
    *_, whole = train.train(settings, *splits[:2])
    next(train.train(settings, *splits[:2], kept))
    other_images = splits.train[0][::-1].copy(), splits.train[1]
    assert next(train.train(settings, other_images, splits.validation, kept)).step == 4
    *before, resumed = train.train(settings, *splits[:2], kept)
    assert len(before) == 1
    chex.assert_trees_all_equal(jax.tree.leaves(resumed), jax.tree.leaves(whole))
    assert len(list(kept.iterdir())) == 1  # That of the other images.
    assert resumed.opt_state[0].num_second_grads == (3 if method == "looksam" else 12)
    assert method == "looksam" or sam_optax.metrics(resumed.opt_state)["reports"] == 3


@pytest.mark.thorough
def test_the_last_line_starts_with_the_accuracy(folder, capsys):
    flags = "--method momentum_sam --rho 0.3 --epochs 4 --train-size 96 --batch-size 24 --rate 0.02"
    command.main(["--data", str(folder), "--checkpoints", str(folder), *flags.split()])
    printed = capsys.readouterr()
    assert float(printed.out.splitlines()[-1].split()[0]) > 90
    assert "4/4" in printed.err  # The progress bar.


def test_settings_are_chosen_on_validation_images_with_a_seed_of_their_own():
    def result(x):
        assert x.seed == runs.TUNING_SEED not in table.SEEDS
        merit = 10 * (x.rate == 0.03) + (x.rho == 0.4)
        return {"validation": {"last": {"accuracy": merit}, "0.8": {"accuracy": -merit}}}

    found = {arm.title: arm for arm in arms.small_arms(result)}
    assert (found["LookSAM"].settings.rate, found["LookSAM"].settings.rho) == (0.03, 0.4)
    assert found["SGD, averaged"].weights == "0.8"
    assert found["SGD, averaged"].settings.rate != 0.03


def test_a_wide_table_shows_only_what_was_measured(tmp_path):
    scores = {"accuracy": 12.34, "log loss": 1.0, "calibration": 2.0}
    path, key = tmp_path / "wrn-16-4-on-1-card.json", runs.key(train.Settings(seed=1))
    path.write_text(json.dumps({key: {"test": {"last": scores}}}))
    assert table.table(Records(path)).splitlines()[2:] == [
        "| SAM | rate 0.5, decay 0.0005, `rho=0.2` | 12.3 | 1.00 | 2.0 | 2 |"
    ]
