"""Look-LayerSAM's ascent."""

from typing import Any

import jax
import jax.numpy as jnp
import optax

from sam_optax._ascents import Climb, as_ascent
from sam_optax._guards.arguments import Scalar, check_number, require_params
from sam_optax._numerics import Tree
from sam_optax._numerics.arithmetic import divide, nonzero, scale
from sam_optax._numerics.many_leaves import crowds, stack, unstack
from sam_optax._numerics.mesh_axes import Axes, splitting_axes
from sam_optax._numerics.norms import norm, norms
from sam_optax._params.roles import stack_axes
from sam_optax._params.views import Mask


def layerwise_ascent(
    max_ratio: Scalar | None = None, *, stacked: Mask = None
) -> optax.GradientTransformationExtraArgs:
    """Look-LayerSAM's ascent, which scales each leaf by its ratio of weight to gradient.

    `min(‖w_l‖/‖g_l‖, max_ratio) · g_l/‖g‖` on leaf `l`, and zero where `g_l = 0`. Its norm is not
    1: it grows without bound as `g → 0` unless capped, and it changes with the scale of the loss,
    so unscale gradients first. No gradient, no state. See `look_layer_sam` for the source.

    Args:
        max_ratio: The cap on `‖w_l‖/‖g_l‖`, or `None` for no cap.
        stacked: The leaves whose first axis counts layers, as after `nn.scan` or `nnx.vmap`, given
            like a `mask`. For another axis, put its number in the place of True. The result is that
            of the same layers kept apart.

    Returns:
        A transformation from `g` to `ε̂/ρ`. Its `update` needs `params`.

    Example:
        >>> import jax.numpy as jnp, sam_optax
        >>> ascent = sam_optax.layerwise_ascent()
        >>> g, w = jnp.array([3.0, 4.0]), jnp.array([10.0, 0.0])
        >>> direction, state = ascent.update(g, ascent.init(w), w)
        >>> [round(x, 2) for x in direction.tolist()]
        [1.2, 1.6]
    """
    if max_ratio is not None:
        check_number("max_ratio", max_ratio, 10.0, "a number > 0 or None", lambda x: x > 0)

    def climb(g: Tree, state: optax.OptState, w: Tree, axes: Axes, **_: Any) -> Climb:
        require_params(w, "`layerwise_ascent`")
        (leaves, structure), weights = jax.tree.flatten(g), jax.tree.leaves(w)
        stacks = {i: axis for i, axis in enumerate(stack_axes(stacked, w)) if axis is not None}
        for i, axis in stacks.items():
            leaves[i], weights[i] = (jnp.moveaxis(x[i], axis, 0) for x in (leaves, weights))
        apart = [i for i in range(len(leaves)) if i not in stacks]
        of_apart = _norms_apart(leaves, weights, apart, axes)
        of_stacks = {i: _norms_by_layer(leaves[i], weights[i], axes) for i in stacks}
        found = [sizes for _, sizes in (*of_apart, *of_stacks.items())]
        size = norm([g_norms for g_norms, _ in found if g_norms.size])

        def lengths(g_norms: jax.Array, w_norms: jax.Array) -> jax.Array:
            # The ratio itself is never formed, since it may overflow where the result does not.
            capped = w_norms if max_ratio is None else jnp.fmin(w_norms, max_ratio * g_norms)
            return jnp.where(g_norms == 0, 0, capped / nonzero(size))

        for group, (g_norms, w_norms) in of_apart:
            wanted = unstack(lengths(g_norms, w_norms))
            for i, *sizes in zip(group, unstack(g_norms), wanted, strict=True):
                leaves[i] = _with_length(leaves[i], *sizes)
        for i, (g_norms, w_norms) in of_stacks.items():
            by_layer = jax.vmap(_with_length, out_axes=stacks[i])
            leaves[i] = by_layer(leaves[i], g_norms, lengths(g_norms, w_norms))
        return Climb(jax.tree.unflatten(structure, leaves), size)

    return as_ascent(climb)


def _norms_apart(
    g: list[jax.Array], w: list[jax.Array], places: list[int], axes: Axes
) -> list[tuple[list[int], jax.Array]]:
    """Some leaves' places and norms. A crowd of small ones is stacked, which compiles quickly."""
    alike = crowds([[tree[i] for i in places] for tree in (g, w)])
    groups = [[places[i] for i in group] for group in alike]
    single = [group[0] for group in groups if len(group) == 1]
    return [(single, _norms([g[i] for i in single], [w[i] for i in single], axes))] + [
        (group, _row_norms(stack([g[i] for i in group]), stack([w[i] for i in group]), axes))
        for group in groups
        if len(group) > 1
    ]


def _norms(g: list[jax.Array], w: list[jax.Array], axes: Axes) -> jax.Array:
    return (norms(g + w, axes) if g else jnp.zeros(0, jnp.float32)).reshape(2, len(g))


def _norms_by_layer(g: jax.Array, w: jax.Array, axes: Axes) -> jax.Array:
    if splitting_axes(w, axes):
        raise ValueError(
            "A `stacked` leaf is split by `shard_map`, which hides whether it is split between or"
            " within its layers. Split it under `jit` instead, or keep its layers apart."
        )
    return _row_norms(g, w, ())


def _row_norms(g: jax.Array, w: jax.Array, axes: Axes) -> jax.Array:
    return jax.vmap(lambda g, w: norms([g, w], axes), out_axes=1)(g, w)


@jax.jit
def _with_length(leaf: jax.Array, size: jax.Array, length: jax.Array) -> jax.Array:
    return scale(length, divide(leaf, size))
