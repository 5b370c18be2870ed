"""A small, non-isotropic regression over several leaves, with its gradient worked out by hand."""

import jax
import jax.numpy as jnp
import numpy as np
import optax

# In the order of `jax.tree.leaves`. Every leading size divides by 4, for sharding.
SHAPES = {"dense": {"bias": (4,), "kernel": (8, 4)}, "norm": {"bias": (4,), "scale": (4,)}}
LAYERS = [slice(0, 4), slice(4, 36), slice(36, 40), slice(40, 44)]
DENSE_BIAS, KERNEL, NORM_BIAS, NORM_SCALE = LAYERS
STEPS, BATCH = 7, 8


def indicator(*layers):
    result = np.zeros(44)
    for layer in layers:
        result[layer] = 1
    return result


def flat(tree):
    leaves = [np.asarray(x) for x in jax.tree.leaves(tree)]
    return np.concatenate(
        [x.astype(complex if np.iscomplexobj(x) else float).ravel() for x in leaves]
    )


def nested(w, dtype=jnp.float32):
    shapes, structure = jax.tree.flatten(SHAPES, is_leaf=lambda x: isinstance(x, tuple))
    parts = zip(LAYERS, shapes, strict=True)
    return structure.unflatten(
        jnp.asarray(w[layer].reshape(shape), dtype) for layer, shape in parts
    )


def _draw(*shape):
    # Exact in float32, so that both precisions start from the same numbers.
    return _rng.normal(size=shape).astype(np.float32).astype(np.float64)


_rng = np.random.default_rng(0)
W0 = 0.5 * _draw(44) + indicator(NORM_SCALE)
W0 = W0.astype(np.float32).astype(np.float64)
XS, YS = _draw(STEPS, BATCH, 8), _draw(STEPS, BATCH, 4)


def params(dtype=jnp.float32):
    return nested(W0, dtype)


def batch(t):
    return XS[t], YS[t]


def loss(params, batch):
    x, y = batch
    hidden = jnp.tanh(x @ params["dense"]["kernel"] + params["dense"]["bias"])
    error = hidden * params["norm"]["scale"] + params["norm"]["bias"] - y
    return 0.5 * jnp.mean(jnp.sum(error**2, axis=-1))


def grad_fn(batch):
    return jax.grad(lambda p: loss(p, batch))


def numpy_grad_fn(x, y):
    def gradient(w):
        hidden = np.tanh(x @ w[KERNEL].reshape(8, 4) + w[DENSE_BIAS])
        error = (hidden * w[NORM_SCALE] + w[NORM_BIAS] - y) / len(x)
        back = error * w[NORM_SCALE] * (1 - hidden**2)
        parts = back.sum(0), (x.T @ back).ravel(), error.sum(0), (error * hidden).sum(0)
        return np.concatenate(parts)

    return gradient


def numpy_grad_fns(shards=1, steps=STEPS):
    """For each step, each shard's gradient function."""
    return [
        list(map(numpy_grad_fn, np.split(XS[t], shards), np.split(YS[t], shards)))
        for t in range(steps)
    ]


def first_row(t, stride=2):
    """Of those that `step` climbs on."""
    return int(t * (5**0.5 - 1) / 2 % 1 * stride)


def numpy_cheap_grad_fns(shards=1, steps=STEPS, moving=False):
    """The same, with an ascent on every second example. The batches come round again."""

    def with_ascent(t, x, y):
        gradient, rows = numpy_grad_fn(x, y), slice(first_row(t) if moving else 0, None, 2)
        gradient.ascent = numpy_grad_fn(x[rows], y[rows])
        return gradient

    def of_shards(t):
        return zip(*(np.split(x, shards) for x in batch(t % STEPS)), strict=True)

    return [[with_ascent(t, x, y) for x, y in of_shards(t)] for t in range(steps)]


def base_optimizer():
    """The optimiser of `reference.train`."""
    return optax.chain(optax.add_decayed_weights(0.01), optax.sgd(0.1, momentum=0.5))


def make_step(tx):
    def step(params, state, batch, refresh=None):
        gradient = grad_fn(batch)
        updates, state = tx.update(
            gradient(params), state, params, grad_fn=gradient, refresh=refresh
        )
        return optax.apply_updates(params, updates), state

    return step


def train(step, params, state, steps=range(STEPS), read=lambda state, params: params):
    """The flat weights after each step, and the last parameters and state."""
    path = []
    for t in steps:
        params, state = step(params, state, batch(t))
        path.append(flat(read(state, params)))
    return np.array(path), params, state
