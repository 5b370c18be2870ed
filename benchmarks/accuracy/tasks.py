"""The accuracy benchmark's tasks: data, a model and a base optimiser, each sized for seconds."""

import functools
from collections.abc import Callable
from dataclasses import dataclass, replace

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.typing import ArrayLike

from benchmarks.common import data, encoder, resnet, reviews
from benchmarks.common.models import CNN, MLP, ViT

VALIDATION_SIZE = 3000
IMAGE_SIDE = 15
LABEL_NOISE = 0.4
CHARACTERS = 16
SHORT_SENTENCE = 20
LARGE_IMAGE_SIDE = 56
TOP_LAYERS = 2
FROZEN_BY_LORA = {"params": {"layers": True, "lora": False, "Dense_0": False}}


@dataclass(frozen=True)
class Task:
    """`learning_rate` and `rho` are where tuning starts.

    A costly task is evaluated a batch at a time.
    """

    model: nn.Module
    train_size: int
    batch_size: int
    epochs: int
    dataset: str = "fashion-mnist"
    label_noise: float = 0.0
    adam: bool = False
    learning_rate: float = 0.05
    rho: float = 0.05
    is_costly: bool = False
    lora: bool = False

    @property
    def steps_per_epoch(self) -> int:
        return self.train_size // self.batch_size


def _clean_and_noisy(
    name: str, task: Task, noisy_rho: float, noise: float = LABEL_NOISE
) -> dict[str, Task]:
    noisy = replace(task, label_noise=noise, rho=noisy_rho)
    return {f"{name}-clean": task, f"{name}-noisy": noisy}


_VIT = ViT(patch=5, width=32, depth=2, heads=2, mlp_width=64)
CLASSIFIERS = {
    **_clean_and_noisy("mlp", Task(MLP((128, 128), layer_norm=True), 2048, 64, 40), 0.1),
    **_clean_and_noisy("cnn", Task(CNN((8, 16)), 2048, 64, 40), 0.1),
    **_clean_and_noisy("vit", Task(_VIT, 1024, 64, 40, adam=True, learning_rate=3e-3), 0.1),
    **_clean_and_noisy("digits", Task(MLP((128, 128)), 1024, 64, 60, dataset="digits"), 0.2),
}
_MINI_LM = encoder.SentenceClassifier(head_scale=0.02)
_TOP = Task(_MINI_LM.clone(top=TOP_LAYERS), 992, 32, 13, "encoded", 0, True, 3e-4, is_costly=True)
_LORA = replace(_TOP, model=_TOP.model.clone(rank=8), learning_rate=3e-3, lora=True)
_RESNET = replace(_TOP, model=resnet.ImageClassifier(), dataset="feature-maps", learning_rate=1e-3)
PRETRAINED = {
    **_clean_and_noisy("encoder", _TOP, 0.05, noise=0.2),
    **_clean_and_noisy("lora", _LORA, 0.05, noise=0.2),
    **_clean_and_noisy("resnet", _RESNET, 0.05),
}
TASKS = {
    **CLASSIFIERS,
    **PRETRAINED,
    # All six layers, briefly, for compression.
    "minilm-clean": Task(_MINI_LM, 512, 32, 4, "short-sentiment", 0, True, 1e-4, is_costly=True),
}


def base_optimiser(
    adam: bool, learning_rate: ArrayLike, steps: ArrayLike
) -> optax.GradientTransformation:
    """Returns AdamW, or SGD with momentum and weight decay, on a cosine schedule."""

    # optax.cosine_decay_schedule needs a concrete length, so each length would compile anew.
    def schedule(step: ArrayLike) -> jax.Array:
        return (1 + jnp.cos(jnp.pi * jnp.divide(step, steps))) / 2 * learning_rate

    if adam:
        return optax.adamw(schedule)
    return optax.chain(optax.add_decayed_weights(5e-4), optax.sgd(schedule, momentum=0.9))


@functools.cache
def load(task: Task) -> data.Splits:
    """Returns the task's data on the device. Only training labels are ever noisy."""
    splits = splits_of(task.dataset, task.train_size)
    train = splits.train.take(slice(task.train_size))
    if task.label_noise:
        train = data.with_label_noise(train, task.label_noise, splits.train.labels.max() + 1)
    return jax.device_put(splits._replace(train=train))


def splits_of(dataset: str, train_size: int) -> data.Splits:
    if dataset == "digits":
        return data.digits()
    if dataset == "characters":
        texts = reviews.sentences(train_size, 1000, 3000)
        return data.Splits(*(reviews.next_characters(part, CHARACTERS) for part in texts))
    if dataset == "short-sentiment":
        model = encoder.checkpoint()
        texts = reviews.sentences(
            train_size, 512, 1024, lambda x: model.lengths(x) <= SHORT_SENTENCE
        )
        return data.Splits(
            *(data.Examples(model.embed(x)[:, :SHORT_SENTENCE], y) for x, y in texts)
        )
    if dataset == "encoded":
        model = encoder.checkpoint()
        frozen = functools.partial(model.transform, model.layers(slice(-TOP_LAYERS)))
        return outputs_of(frozen, splits_of("short-sentiment", train_size))
    if dataset == "feature-maps":
        large = data.fashion_mnist(train_size, 512, LARGE_IMAGE_SIDE, test_size=1024)
        return outputs_of(lambda grey: resnet.below_last_block(grey.repeat(3, axis=-1)), large)
    images = data.fashion_mnist(train_size, VALIDATION_SIZE, IMAGE_SIDE)
    return data.Splits(*map(data.lower_halves, images)) if dataset == "halves" else images


def outputs_of(frozen: Callable[[jax.Array], jax.Array], splits: data.Splits) -> data.Splits:
    """Returns the outputs of the frozen lower layers, which then need not run on every step."""
    compact = jax.jit(lambda x: frozen(x).astype(jnp.float16))
    return data.Splits(
        *(
            data.Examples(np.concatenate([compact(part) for part in np.split(x, len(x) // 32)]), y)
            for x, y in splits
        )
    )
