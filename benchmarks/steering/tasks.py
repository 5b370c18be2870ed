"""The tasks. A rule may be tried on `DEVELOPMENT` while it is changed; `JUDGES` only judge it."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import flax.linen as nn
import jax.numpy as jnp

from benchmarks.common import encoder, reviews
from benchmarks.common.models import CNN, MLP, LanguageModel, ViT
from benchmarks.forecasting.model import Forecaster
from benchmarks.steering import data
from benchmarks.steering.models import OSCILLATOR, POISSON, BagOfWords, Network


class Task(NamedTuple):
    """With `adam` the optimiser is AdamW, and else SGD. Tuning starts at `rho`."""

    title: str
    model: nn.Module
    load: Callable[[], data.Data]
    steps: int
    batch_size: int
    rate: float
    adam: bool
    rho: float = 0.05
    report_every: int = 50
    seeds: int = 3  # More where an error varies severalfold from seed to seed.
    pretraining: "Task | None" = None


_clothes = partial(data.named, "fashion-mnist")
_LAYER_NORM = MLP((128, 128), layer_norm=True)
_BATCH_NORM = Network((128, 128), 10, batch_norm=True)
_SMOOTH = Network((64, 64), activation=nn.gelu)

# fmt: off
_PRETRAINING = Task("", _LAYER_NORM, partial(data.other_clothes, 16384), 1500, 64, 0.05, False)
DEVELOPMENT = {
    "digits-noisy": Task(
        "Digits, 40% wrong labels", MLP((128, 128)), partial(data.named, "digits", 768, 0.4),
        960, 64, 0.05, False, 0.2,
    ),
    "clothes-noisy": Task(
        "Clothes, 40% wrong labels", _LAYER_NORM, partial(_clothes, 2048, 0.4),
        1280, 64, 0.05, False, 0.1, report_every=32,
    ),
    "retraining-noisy": Task(
        "Fine-tuning an MLP, 20% wrong labels", _LAYER_NORM, partial(_clothes, 1024, 0.2),
        600, 64, 1e-3, True, 0.2, pretraining=_PRETRAINING,
    ),
    "clothes": Task(
        "Clothes, BatchNorm", _BATCH_NORM, partial(_clothes, 4096), 960, 128, 0.1, False,
    ),
    "teacher": Task(
        "A random network's labels, BatchNorm", _BATCH_NORM,
        lambda: data.centred(data.sampled(data.teacher, 16, 4096)),
        1280, 128, 0.2, False, report_every=32,
    ),
    "halves": Task(
        "Half an image from the other", MLP((256, 256), classes=105),
        partial(data.named, "halves", 512), 800, 64, 1e-3, True,
    ),
    "samformer": Task(
        "Forecasting ETTh2, a transformer", Forecaster(96),
        partial(data.forecasts, "ETTh2", 512, 96, slice(None)),
        1000, 32, 1e-3, True, 0.35, report_every=125,
    ),
    "narrow": Task(
        "Clothes, an MLP that underfits", MLP((12, 12)), partial(_clothes, 32768),
        1536, 128, 0.02, False, 0.0125, report_every=256,
    ),
    "sine": Task(
        "A sine", Network((32, 32), activation=jnp.tanh),
        lambda: data.centred(data.sampled(data.sine, 1, 1024)), 4000, 128, 1e-2, True, 0.001,
        seeds=12,
    ),
    "oscillator": Task(
        "An oscillator's equation", OSCILLATOR, partial(data.sampled, data.oscillator, 1, 1024),
        3000, 128, 1e-2, True, 0.001,
        seeds=12,
    ),
}
JUDGES = {
    "cnn-noisy": Task(
        "A CNN, 40% wrong labels", CNN((8, 16)), partial(_clothes, 2048, 0.4),
        1280, 64, 0.05, False, 0.1,
    ),
    "encoder-noisy": Task(
        "Fine-tuning BERT, 20% wrong labels", encoder.SentenceClassifier(head_scale=0.02, top=1),
        partial(data.below_last_layer, 512, 0.2), 192, 32, 3e-4, True, 0.1, report_every=16,
    ),
    "friedman-noisy": Task(
        "Regression, noisy targets", _SMOOTH,
        lambda: data.centred(data.sampled(data.friedman, 10, 512, 0.5)), 2000, 64, 1e-2, True,
    ),
    "vit": Task(
        "Clothes, a ViT", ViT(patch=5, width=32, depth=2, heads=2, mlp_width=64),
        partial(_clothes, 1024), 640, 64, 3e-3, True, 0.1,
    ),
    "words": Task(
        "Sentiment, a bag of words", BagOfWords(), partial(data.hashed_words, 3072),
        640, 128, 3e-3, True, report_every=32,
    ),
    "load": Task(
        "Forecasting ETTh1's load, an MLP", Network((256, 256), 48),
        partial(data.forecasts, "ETTh1", 168, 48, 0), 1500, 64, 1e-3, True, 0.1,
    ),
    "language": Task(
        "A language model that underfits", LanguageModel(len(reviews.ALPHABET) + 1),
        partial(data.named, "characters", 1024), 640, 32, 3e-3, True, 0.025,
    ),
    "friedman": Task(
        "Regression, exact targets", _SMOOTH,
        lambda: data.centred(data.sampled(data.friedman, 5, 2048)), 3000, 128, 1e-2, True, 0.001,
        seeds=12,
    ),
    "poisson": Task(
        "Poisson's equation", POISSON, partial(data.sampled, data.poisson, 2, 2048),
        2000, 128, 1e-2, True, 0.001,
        seeds=12,
    ),
}
# fmt: on
TASKS = JUDGES | DEVELOPMENT
