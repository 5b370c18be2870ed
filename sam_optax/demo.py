"""SGD, SAM and LookSAM on handwritten digits with noisy labels: `python -m sam_optax.demo`.

An example to read and copy, not part of the API. `make_epoch` has the training step.
"""

import argparse
import time
from collections.abc import Callable, Sequence
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

import sam_optax

try:
    import flax.linen as nn
    from sklearn.datasets import load_digits
    from tqdm import tqdm
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(
        f'The demo needs {error.name}. In a clone of sam_optax, run: pip install ".[demo]"',
        name=error.name,
    ) from None

Tree = Any

TRAIN_SIZE, VALIDATION_SIZE = 1024, 273  # The other 500 images are the test set.
BATCH_SIZE = 64
STEPS_PER_EPOCH = TRAIN_SIZE // BATCH_SIZE
NOISE = 0.4


class Data(NamedTuple):
    images: np.ndarray
    labels: np.ndarray


class Recipe(NamedTuple):
    method: optax.GradientTransformation
    learning_rate: float
    epochs: int = 60
    ascent_fraction: Literal["auto"] | None = None


class Result(NamedTuple):
    accuracies: list[float]
    gradients: int
    train_seconds: float
    compile_seconds: float


# The first is SAM's recipe with SAM taken out, and the second adds the recommended call to it.
# Each of the others was the best of twelve on the validation set, over three seeds: learning rates
# of 0.01, 0.03 and 0.1, by four of the setting in its comment.
RECIPES = {
    "SGD": Recipe(optax.identity(), learning_rate=0.03),
    'SAM, "held_out"': Recipe(sam_optax.sam(rho="held_out"), 0.03, ascent_fraction="auto"),
    "SGD, weight decay": Recipe(optax.add_decayed_weights(0.01), 0.01),  # 0, 0.001, 0.01, 0.03
    "SGD, short run": Recipe(optax.identity(), 0.1, epochs=10),  # 5, 10, 20, 30
    "SAM": Recipe(sam_optax.sam(rho=0.5), 0.03),  # 0.1, 0.2, 0.3, 0.5
    "LookSAM": Recipe(sam_optax.looksam(rho=0.5, k=5), 0.03),  # The same four radii
}


class MLP(nn.Module):
    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        x = nn.relu(nn.Dense(128)(x))
        x = nn.relu(nn.Dense(128)(x))
        return nn.Dense(10)(x)


def mislabelled(data: Data, share: float, rng: np.random.Generator) -> Data:
    wrong, labels = round(share * len(data.labels)), data.labels.copy()
    labels[:wrong] = (labels[:wrong] + rng.integers(1, 10, wrong)) % 10
    return Data(data.images, labels)


def load_data(noise: float = NOISE) -> tuple[Data, Data, Data]:
    """The training, validation and test sets. A share `noise` of the training labels is wrong."""
    images, labels = load_digits(return_X_y=True)
    rng = np.random.default_rng(0)
    order = rng.permutation(len(labels))
    images, labels = (images[order] / 8 - 1).astype(np.float32), labels[order]
    ends = [TRAIN_SIZE, TRAIN_SIZE + VALIDATION_SIZE]
    train, validation, test = map(Data, np.split(images, ends), np.split(labels, ends))
    return mislabelled(train, noise, rng), validation, test


@jax.jit
def init_params(seed: int) -> Tree:
    return MLP().init(jax.random.key(seed), np.zeros((1, 64), np.float32))


@jax.jit
def loss(params: Tree, batch: Data) -> jax.Array:
    logits = MLP().apply(params, batch.images)
    return optax.softmax_cross_entropy_with_integer_labels(logits, batch.labels).mean()


@jax.jit
def accuracy(params: Tree, data: Data) -> jax.Array:
    return 100 * (jnp.asarray(MLP().apply(params, data.images)).argmax(-1) == data.labels).mean()


def make_epoch(
    tx: optax.GradientTransformationExtraArgs, ascent_fraction: Literal["auto"] | None = None
) -> Callable[[Tree, Data], Tree]:
    def step(carry: Tree, batch: Data) -> tuple[Tree, None]:
        params, state, _ = sam_optax.step(tx, loss, *carry, batch, ascent_fraction=ascent_fraction)
        return (params, state), None

    return lambda carry, batches: jax.lax.scan(step, carry, batches)[0]


def shuffled_batches(data: Data, rng: np.random.Generator) -> Data:
    order = rng.permutation(TRAIN_SIZE).reshape(STEPS_PER_EPOCH, BATCH_SIZE)
    return Data(data.images[order], data.labels[order])


def run(recipe: Recipe, train: Data, held_out: Data, test: Data, seeds: int, bar: tqdm) -> Result:
    """Trains once for each seed. The gradients and the training time are those of one run."""
    schedule = optax.cosine_decay_schedule(recipe.learning_rate, recipe.epochs * STEPS_PER_EPOCH)
    tx = optax.chain(recipe.method, optax.sgd(schedule, momentum=0.9))  # SAM goes first.

    params = init_params(0)
    example = (params, tx.init(params)), shuffled_batches(train, np.random.default_rng(0))
    start = time.perf_counter()
    epoch = jax.jit(make_epoch(tx, recipe.ascent_fraction)).lower(*example).compile()
    compile_seconds = time.perf_counter() - start

    accuracies, seconds = [], []
    for seed in range(seeds):
        params, rng = init_params(seed), np.random.default_rng(seed)
        state = tx.init(params)
        start = time.perf_counter()
        for _ in range(recipe.epochs):
            batches = shuffled_batches(train, rng)
            params, state = jax.block_until_ready(epoch((params, state), batches))
            if recipe.ascent_fraction:
                losses = loss(params, train), loss(params, held_out)
                state = sam_optax.report_losses(state, *losses)
            bar.update()
        seconds.append(time.perf_counter() - start)
        accuracies.append(float(accuracy(params, test)))

    steps = optax.tree.get(state, "count")
    if recipe.ascent_fraction:
        gradients = steps * sam_optax.metrics(state)["gradients_per_step"]
    else:
        gradients = steps + optax.tree.get(state, "num_second_grads", default=0)
    return Result(accuracies, round(float(gradients)), float(np.median(seconds)), compile_seconds)


def table(results: dict[str, Result]) -> str:
    lines = [f"{'':17}  Test accuracy (%)  Gradients  Training (s)  Compiling (s)"]
    for name, (accuracies, gradients, train_seconds, compile_seconds) in results.items():
        spread = f" ± {np.std(accuracies, ddof=1):.1f}" if len(accuracies) > 1 else ""
        score = f"{np.mean(accuracies):.1f}{spread}"
        lines.append(
            f"{name:17}  {score:>17}  {gradients:9}  {train_seconds:12.2f}  {compile_seconds:13.2f}"
        )
    return "\n".join(lines)


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(
        prog="python -m sam_optax.demo", description="Compare SGD, SAM and LookSAM on digits."
    )
    parser.add_argument("--seeds", type=int, default=5, help="runs of each optimiser (default: 5)")
    seeds = parser.parse_args(argv).seeds
    if seeds < 1:
        parser.error("--seeds must be at least 1.")

    train, validation, test = load_data()
    # Whoever has noisy labels to train on has noisy ones to hold out.
    held_out = mislabelled(validation, NOISE, np.random.default_rng(0))
    print(f"An MLP on {TRAIN_SIZE} digits, {NOISE:.0%} of them mislabelled.", flush=True)
    results = {}
    epochs = seeds * sum(recipe.epochs for recipe in RECIPES.values())
    with tqdm(total=epochs, unit="epoch", leave=False) as bar:
        for name, recipe in RECIPES.items():
            bar.set_description(name)
            results[name] = run(recipe, train, held_out, test, seeds, bar)
    print(f"\n{table(results)}\n")
    if seeds > 1:
        print(f"Mean ± standard deviation over {seeds} seeds; costs are for one run.")
    print('"SGD" is SAM\'s recipe without SAM, and "held_out" adds SAM to it with no tuning.')
    print("The others were tuned alike on clean validation data.")


if __name__ == "__main__":
    main()
