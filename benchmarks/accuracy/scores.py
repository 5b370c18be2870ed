"""How right a classifier is, and how well it knows it."""

from typing import Any

import numpy as np
from scipy.special import log_softmax

from benchmarks.accuracy.tasks import Task
from benchmarks.accuracy.training import predict
from benchmarks.common.data import Examples

BINS = 15


def scores(task: Task, params: Any, examples: Examples) -> dict[str, float]:
    return of_logits(predict(task, params, examples), np.asarray(examples.labels))


def of_logits(logits: np.ndarray, labels: np.ndarray) -> dict[str, float]:
    """Returns the accuracy (%), the log loss and the expected calibration error (points)."""
    logs = log_softmax(logits.astype(np.float64), axis=-1)
    confidence, is_right = np.exp(logs.max(axis=-1)), logs.argmax(axis=-1) == labels
    bins = np.digitize(confidence, np.arange(1, BINS) / BINS)
    gaps = np.bincount(bins, is_right - confidence)
    return {
        "accuracy": round(100 * float(is_right.mean()), 2),
        "log loss": round(-float(logs[np.arange(len(labels)), labels].mean()), 4),
        "calibration": round(100 * float(np.abs(gaps).sum() / len(labels)), 2),
    }
