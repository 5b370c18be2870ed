"""N:M pruning, the pattern that sparse matrix units can use."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp

from sam_optax._numerics.arithmetic import scalar_dtype
from sam_optax._params.layouts import Layout, with_axes
from sam_optax._params.views import Mask
from sam_optax.compression._compressor import Compressor, Occasion, of_weights
from sam_optax.compression._cutoff import magnitude_bits
from sam_optax.compression._weights import Weight

Axis = int | Callable[[str, tuple[int, ...]], int | None] | None


def prune_n_m(
    n: int = 2, m: int = 4, *, axis: Axis = None, mask: Mask = None, stacked: Mask = None
) -> Compressor:
    """Keeps the `n` largest of every `m` neighbouring weights, along each layer's inputs.

    Of equal weights the earlier go first. A pruned weight gets no gradient.

    Args:
        n: How many of a group are kept.
        m: The size of a group, at most 32.
        axis: The axis of a layer's inputs, or a function `(name, shape) → axis or None`. By
            default it is looked up by name and shape, and a leaf that leaves a doubt is refused.
        mask: The leaves to compress, as in `optax.masked`. By default, `weight_mask`.
        stacked: The leaves that hold many layers, as in `weight_mask`.

    Example:
        >>> import jax.numpy as jnp
        >>> from sam_optax import compression
        >>> params = {"weight": jnp.array([[1.0, -4.0, 3.0, 2.0]])}
        >>> compression.prune_n_m(2, 4)(params)["weight"].tolist()
        [[0.0, -4.0, 3.0, 0.0]]
    """
    if not (type(n) is type(m) is int and 0 < n <= m <= 32):
        raise ValueError(
            f"`n` and `m` must be whole numbers with 0 < n ≤ m ≤ 32, as in `prune_n_m(2, 4)`, but"
            f" got {n!r} and {m!r}."
        )

    def pruned(weight: Weight, layout: Layout) -> jax.Array:
        # A depthwise kernel has no axis of inputs, but its channels are on the last but one.
        (along,) = layout.axes("i") or (len(layout.shape) - 2,)
        if not layout.shape or layout.shape[along] % m:
            raise ValueError(
                f"{layout.name} has shape {layout.shape}, and groups of {m} do not divide its axis"
                f" {along}. Leave it out with `mask=`, as is usual for a first layer, or name"
                " another `axis=`."
            )
        is_after_layers = layout.stack_axis is not None and along >= layout.stack_axis
        return _keep_largest(weight.array, n, m, along + is_after_layers)

    def all_pruned(weights: list[Weight], _: Occasion) -> list[jax.Array]:
        return list(map(pruned, weights, with_axes([x.layout for x in weights], "axis", axis)))

    return of_weights(all_pruned, mask, stacked)


@functools.partial(jax.jit, static_argnums=(1, 2, 3))
def _keep_largest(w: jax.Array, n: int, m: int, axis: int) -> jax.Array:
    grouped = (*w.shape[:axis], w.shape[axis] // m, m, *w.shape[axis + 1 :])
    sizes = magnitude_bits(w, scalar_dtype(w)).reshape(grouped)
    members = jnp.unstack(sizes, axis=axis + 1)

    def is_kept(i: int) -> jax.Array:
        ahead = [x >= members[i] if j > i else x > members[i] for j, x in enumerate(members)]
        return jnp.uint32(sum(x.astype(jnp.int32) for x in ahead) < n)

    # A bit for each member. Without the barrier a CPU would rank a group again for each of them.
    bits = jax.lax.optimization_barrier(sum(is_kept(i) << i for i in range(m)))
    place = jax.lax.broadcasted_iota(jnp.uint32, grouped, axis + 1)
    keep = (jnp.expand_dims(bits, axis + 1) >> place) & 1 == 1
    return jnp.where(keep, w.reshape(grouped), 0).reshape(w.shape)
