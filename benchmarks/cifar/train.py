"""Training an image classifier with Flax Linen. Each line that SAM adds is marked `# SAM`."""

import dataclasses
import functools
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import serialization
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from tqdm import tqdm

import sam_optax
import sam_optax.linen
from benchmarks.cifar.augment import augment, normalise
from benchmarks.cifar.models import Small, WideResNet

MODELS: dict[str, Any] = {
    "small": Small,
    "wrn-16-4": functools.partial(WideResNet, 16, 4),
    "wrn-28-10": functools.partial(WideResNet, 28, 10),
}
RADII = {"sam": 0.2, "looksam": 0.2, "momentum_sam": 3.0, "asam": 1.0}
METHODS = ("sgd", *RADII, "recommended", "auto")
LOOK_PERIOD = 5

Images = tuple[Any, Any]  # Bytes of shape (count, height, width, 3), and their labels.


@dataclasses.dataclass(frozen=True)
class Settings:
    """The defaults are the published ones. `rho=None` is the method's entry in `RADII`."""

    model: str = "wrn-16-4"
    method: str = "sam"
    epochs: int = 200
    batch_size: int = 256
    rate: float = 0.5
    weight_decay: float = 5e-4
    rho: float | None = None
    alpha: float | None = 0.1
    seed: int = 0


SMALL = Settings("small", epochs=80, batch_size=128)  # Sized for a CPU, on this many images:
SMALL_TRAIN_SIZE = 2048


class TrainState(sam_optax.linen.TrainState):  # SAM: in place of Flax's own.
    batch_stats: Any


def optimizer(settings: Settings, steps_per_epoch: int) -> optax.GradientTransformation:
    ramp, steps = steps_per_epoch * (settings.epochs > 1), steps_per_epoch * settings.epochs
    rate = optax.warmup_cosine_decay_schedule(0, settings.rate, ramp, steps)
    sgd = optax.chain(optax.add_decayed_weights(settings.weight_decay), optax.sgd(rate, 0.9))
    rho = RADII.get(settings.method, 0) if settings.rho is None else settings.rho
    return {  # SAM
        "sgd": sgd,
        "sam": optax.chain(sam_optax.sam(rho), sgd),
        "looksam": optax.chain(sam_optax.looksam(rho, k=LOOK_PERIOD, alpha=settings.alpha), sgd),
        "momentum_sam": sam_optax.momentum_sam(sgd, rho),
        "asam": optax.chain(sam_optax.asam(rho), sgd),
        "recommended": optax.chain(sam_optax.sam("held_out"), sgd),
        "auto": optax.chain(sam_optax.sam("auto"), sgd),
    }[settings.method]


def step_options(method: str, step: int) -> dict[str, Any]:  # SAM
    """With a static `refresh`, LookSAM is two programs, and neither has a branch."""
    if method == "looksam":
        return {"refresh": step % LOOK_PERIOD == 0}
    return {"ascent_fraction": "auto"} if method in ("recommended", "auto") else {}


def on_devices(*axes: str) -> NamedSharding:
    """A copy on every device, or with `"batch"` a share of the examples on each."""
    return NamedSharding(Mesh(jax.devices(), "batch"), PartitionSpec(*axes))


def first_state(settings: Settings, data: Images) -> TrainState:
    dtype = jnp.float32 if jax.default_backend() == "cpu" else jnp.bfloat16
    model = MODELS[settings.model](classes=100, dtype=dtype)
    variables = jax.jit(model.init)(jax.random.key(settings.seed), normalise(data[0][:1]))
    tx = optimizer(settings, len(data[1]) // settings.batch_size)
    return TrainState.create(apply_fn=model.apply, tx=tx, **variables)


@functools.partial(jax.jit, static_argnames="size")
def take_batch(data: Images, order: jax.Array, index: int, key: jax.Array, size: int) -> Images:
    rows = jax.lax.dynamic_slice_in_dim(order, index * size, size)
    rows = jax.lax.with_sharding_constraint(rows, on_devices("batch"))
    keys = jax.random.split(jax.random.fold_in(key, index), size)
    batch = augment(data[0][rows], keys), data[1][rows]
    return jax.lax.with_sharding_constraint(batch, on_devices("batch"))


def batches(data: Images, settings: Settings, epoch: int) -> Iterator[Images]:
    """They depend on the seed and the epoch alone, so a resumed run sees the same."""
    order_key, key = jax.random.split(jax.random.fold_in(jax.random.key(settings.seed), epoch))
    order = jax.device_put(jax.random.permutation(order_key, len(data[1])), on_devices())
    for index in range(len(order) // settings.batch_size):
        yield take_batch(data, order, index, key, settings.batch_size)


def cross_entropy(logits: Any, labels: Any) -> jax.Array:
    targets = optax.smooth_labels(jax.nn.one_hot(labels, logits.shape[-1]), 0.1)
    return optax.softmax_cross_entropy(logits, targets).mean()


@functools.partial(jax.jit, static_argnames=("refresh", "ascent_fraction"), donate_argnums=0)
def train_step(state: TrainState, batch: Images, **options: Any) -> tuple[TrainState, jax.Array]:
    def loss_fn(params: Any, batch: Images) -> tuple[jax.Array, Any]:
        variables = {"params": params, "batch_stats": state.batch_stats}
        logits, new = state.apply_fn(variables, batch[0], mutable="batch_stats")
        return cross_entropy(logits, batch[1]), new

    # SAM: in place of `jax.value_and_grad` and `apply_gradients`.
    state, (loss, new) = state.take_step(loss_fn, batch, has_aux=True, **options)
    return state.replace(**new), loss


def train(
    settings: Settings, data: Images, validation: Images, checkpoints: Path | None = None
) -> Iterator[TrainState]:
    """Yields the state after each epoch. The next epoch overwrites its arrays."""
    steps_per_epoch = len(data[1]) // settings.batch_size
    state = first_state(settings, data)
    # A run resumes only from a checkpoint of the same settings and images.
    fingerprint = zlib.crc32(data[0].tobytes(), zlib.crc32(repr(settings).encode()))
    path = checkpoints and checkpoints / f"{settings.model}-{settings.method}-{fingerprint:08x}"
    if path and path.exists():
        state = serialization.from_bytes(state, path.read_bytes())
    done = int(state.step) // steps_per_epoch
    state = state.replace(step=np.asarray(state.step, np.int32))
    state, data, validation = jax.device_put((state, data, validation), on_devices())

    epochs = tqdm(range(done, settings.epochs), settings.method, settings.epochs, initial=done)
    for epoch in epochs:
        for step, batch in enumerate(batches(data, settings, epoch), epoch * steps_per_epoch):
            state, loss = train_step(state, batch, **step_options(settings.method, step))
            if step % 8 == 0:  # Devices simulated on a CPU hang if too many steps are queued.
                loss.block_until_ready()
        if settings.method == "recommended" and is_report_due(epoch, steps_per_epoch):  # SAM
            state = sam_optax.report_losses(state, loss_on(state, data), loss_on(state, validation))
        epochs.set_postfix(loss=float(loss))
        if path and epoch + 1 < settings.epochs:
            path.parent.mkdir(parents=True, exist_ok=True)
            path.with_suffix(".draft").write_bytes(serialization.to_bytes(state))
            path.with_suffix(".draft").replace(path)
        yield state
    if path:
        path.unlink(missing_ok=True)


@jax.jit
def _logits(state: TrainState, images: jax.Array) -> jax.Array:
    images = jax.lax.with_sharding_constraint(normalise(images), on_devices("batch"))
    variables = {"params": state.params, "batch_stats": state.batch_stats}
    return state.apply_fn(variables, images, training=False)


def predict(state: TrainState, images: Any) -> np.ndarray:
    return np.concatenate([_logits(state, images[i : i + 500]) for i in range(0, len(images), 500)])


def loss_on(state: TrainState, examples: Images) -> jax.Array:
    """On the first 500, with no augmentation."""
    return cross_entropy(predict(state, examples[0][:500]), examples[1][:500])


def is_report_due(epoch: int, steps_per_epoch: int) -> bool:
    """After every epoch, or about every 50 steps if the epochs are shorter."""
    return epoch % max(1, 50 // steps_per_epoch) == 0


@jax.jit
def _gather_statistics(state: TrainState, images: jax.Array) -> TrainState:
    variables = {"params": state.params, "batch_stats": state.batch_stats}
    return state.replace(**state.apply_fn(variables, images, mutable="batch_stats")[1])


def with_weights(state: TrainState, params: Any, settings: Settings, data: Images) -> TrainState:
    """`state` with other weights, and BatchNorm's statistics gathered again for them."""
    state, data = state.replace(params=params), jax.device_put(data, on_devices())
    stream = (batch for epoch in range(50) for batch in batches(data, settings, epoch))
    for _, (images, _) in zip(range(50), stream, strict=False):
        state = jax.block_until_ready(_gather_statistics(state, images))
    return state


def to_evaluate(state: TrainState, settings: Settings, data: Images) -> TrainState:
    if settings.method != "momentum_sam":
        return state
    # SAM: this method alone keeps the loop's weights perturbed.
    return with_weights(state, sam_optax.eval_params(state.opt_state, state.params), settings, data)
