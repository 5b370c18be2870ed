"""Errors for a `compress` that spoils the tree, or that lets no gradient through."""

from collections.abc import Callable

import jax
import jax.numpy as jnp

from sam_optax._guards.jaxprs import reached, reached_outputs
from sam_optax._numerics import Tree

_ROUNDINGS = {"round", "floor", "ceil", "sign", "gt", "ge", "lt", "le", "argmin", "argmax"}


def check_same_kind(result: Tree, params: Tree) -> None:
    def kinds(tree: Tree) -> dict[str, str]:
        return {
            jax.tree_util.keystr(path) or "the root": (
                f"{x.dtype}{list(x.shape)}" if hasattr(x, "dtype") else type(x).__name__
            )
            for path, x in jax.tree.leaves_with_path(tree)
        }

    got, expected = kinds(result), kinds(params)
    if got != expected:
        path = next(path for path in expected | got if got.get(path) != expected.get(path))
        has, had = (each.get(path, "nothing") for each in (got, expected))
        problem = f"at {path} it gave {has} for {had}"
    elif jax.tree.structure(result) != jax.tree.structure(params):
        problem = "its containers are of other types"
    else:
        return
    raise ValueError(
        "`compress` must return parameters of the same structure, shapes and dtypes, but"
        f" {problem}. Set pruned weights to zero, and cast rounded ones back: `.astype(w.dtype)`."
    )


def check_gradient_flows(function: Callable[[Tree], Tree], view: Tree) -> None:
    """Judges the program and not its values, so it works under `jit`."""

    def pull_back(cotangent: Tree, view: Tree) -> Tree:
        result, pullback = jax.vjp(function, view)
        # The product has the result's type, as `shard_map` demands.
        return pullback(jax.tree.map(lambda c, x: c * jnp.zeros_like(x), cotangent, result))

    forward, backward = jax.make_jaxpr(function)(view), jax.make_jaxpr(pull_back)(view, view)
    is_computed = reached_outputs(forward.jaxpr, forward.jaxpr.invars)
    # `round(w / s) * s` has a gradient, but only that of its scale, which comes through a sum.
    operations = reached(forward.jaxpr, forward.jaxpr.invars)
    is_rounded = operations & _ROUNDINGS or {"convert_element_type", "reduce_max"} <= operations
    cotangents = backward.jaxpr.invars[: len(is_computed)]
    flows = reached_outputs(backward.jaxpr, cotangents, {"reduce_sum"} if is_rounded else set())
    leaves = zip(jax.tree.leaves_with_path(view), is_computed, flows, strict=True)
    for (path, _), computed, has_gradient in leaves:
        if not has_gradient and (computed or not any(flows)):
            name = jax.tree_util.keystr(path) or "the weights"
            raise ValueError(
                f"No gradient flows through `compress` to {name}, as with plain rounding, so"
                " training could not prepare for it. Declare a straight-through rule:"
                " `sam_optax.compression.straight_through(jnp.round)`, or"
                " `w + jax.lax.stop_gradient(rounded - w)` in your own function."
            )
