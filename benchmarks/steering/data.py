"""Each task's examples. Those held out are as noisy as the training set; the others are clean."""

import functools
import zlib
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from benchmarks.accuracy.tasks import outputs_of
from benchmarks.accuracy.tasks import splits_of as accuracy_splits
from benchmarks.common import data, encoder, reviews
from benchmarks.common.data import Examples, Splits
from benchmarks.forecasting import series
from benchmarks.steering.models import FREQUENCY, WORDS

HELD_OUT = 256


class Data(NamedTuple):
    train: Examples
    held_out: Examples  # It steers the radius, or stops the plain optimiser early.
    validation: Examples  # It tunes the fixed radius.
    test: Examples


def _holding_out(splits: Splits, size: int, noise: float = 0) -> Data:
    """`noise` is the share of wrong labels, or the deviation that is added to real ones."""
    pool = splits.train.take(slice(size + HELD_OUT))
    if pool.labels.dtype.kind == "f":
        errors = np.random.default_rng(1).normal(0, noise, pool.labels.shape)
        pool = Examples(pool.inputs, (pool.labels + errors).astype(np.float32))
    elif noise:
        pool = data.with_label_noise(pool, noise, pool.labels.max() + 1)
    return Data(pool.take(slice(size)), pool.take(slice(size, None)), *splits[1:])


def named(dataset: str, size: int, noise: float = 0) -> Data:
    """From one of the accuracy benchmark's data sets."""
    return _holding_out(accuracy_splits(dataset, size + HELD_OUT), size, noise)


def other_clothes(size: int) -> Data:
    """Images that no task with under 4,096 of them has, to pretrain on."""
    splits = accuracy_splits("fashion-mnist", 4096 + size + HELD_OUT)
    return _holding_out(splits._replace(train=splits.train.take(slice(4096, None))), size)


def sampled(target: Callable, dimensions: int, size: int, noise: float = 0) -> Data:
    """Of a function on the unit cube."""
    points = np.random.default_rng(0).random((size + HELD_OUT + 4096, dimensions), np.float32)
    labels = target(points)
    pool = Examples(points, labels.astype(np.float32 if labels.dtype.kind == "f" else np.int32))
    parts = slice(-4096), slice(-4096, -2048), slice(-2048, None)
    return _holding_out(Splits(*map(pool.take, parts)), size, noise)


def centred(found: Data) -> Data:
    return Data(*(Examples(2 * x - 1, y) for x, y in found))


def sine(x: np.ndarray) -> np.ndarray:
    return np.sin(10 * (2 * x - 1))


def friedman(x: np.ndarray) -> np.ndarray:
    """Friedman's first function of five inputs, at about unit variance."""
    a, b, c, d, e = x.T[:5, :, None]
    return (10 * np.sin(np.pi * a * b) + 20 * (c - 0.5) ** 2 + 10 * d + 5 * e - 14.4) / 4.9


def teacher(x: np.ndarray) -> np.ndarray:
    """The ten classes of a random network: clean labels that are hard to learn."""
    rng = np.random.default_rng(2)
    hidden = np.abs((x - 0.5) @ rng.normal(size=(x.shape[1], 16)))
    return ((hidden - hidden.mean(axis=0)) @ rng.normal(size=(16, 10))).argmax(axis=1)


def oscillator(t: np.ndarray) -> np.ndarray:
    """The right-hand side of `u″/ω² + u = 0`, and the solution that starts at rest from 1."""
    return np.concatenate([0 * t, np.cos(FREQUENCY * t)], axis=1)


def poisson(x: np.ndarray) -> np.ndarray:
    """The right-hand side of `−Δu/(8π²) = f`, and the solution, which is the same."""
    return np.prod(np.sin(2 * np.pi * x), axis=1, keepdims=True).repeat(2, axis=1)


def forecasts(name: str, history: int, horizon: int, channels: slice | int) -> Data:
    """Windows of a series. Those held out are from the months after the training set."""

    def windows(hours: np.ndarray, stride: int) -> Examples:
        spans = sliding_window_view(hours[channels], history + horizon, axis=-1)
        spans = np.moveaxis(spans, -2, 0)[::stride]
        return Examples(spans[..., :history], spans[..., history:])

    hours, rng = series.load(name), np.random.default_rng(0)
    train, later, test = map(windows, hours, (2, 4, 4))
    train, later = (x.take(rng.permutation(len(x.labels))) for x in (train, later))
    return Data(train, later.take(slice(HELD_OUT)), later, test)


def hashed_words(size: int) -> Data:
    def numbers(text: str) -> list[int]:
        found = [1 + zlib.crc32(word.encode()) % (WORDS - 1) for word in text.split()]
        return (found + [0] * 32)[:32]

    texts = reviews.sentences(size + HELD_OUT, 2000, 3000)
    splits = (Examples(np.array([*map(numbers, x)], np.int32), y) for x, y in texts)
    return _holding_out(Splits(*splits), size)


def below_last_layer(size: int, noise: float) -> Data:
    """Short sentences, as the pretrained encoder's last layer reads them."""
    model = encoder.checkpoint()
    frozen = functools.partial(model.transform, model.layers(slice(-1)))
    splits = outputs_of(frozen, accuracy_splits("short-sentiment", size + HELD_OUT))
    return _holding_out(splits, size, noise)
