"""Errors for a `compress` that spoils the tree, or that lets no gradient through."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax.extend import core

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
    structures = {jax.tree.structure(tree) for tree in (result, params)}
    if got != expected:
        path = next(path for path in expected | got if got.get(path) != expected.get(path))
        has, had = (each.get(path, "nothing") for each in (got, expected))
        problem = f"at {path} it gave {has} for {had}"
    elif len(structures) > 1:
        problem = f"its containers differ from those of this {type(params).__name__}"
    else:
        return
    raise ValueError(
        "`compress` must return parameters of the same structure, shapes and dtypes, but"
        f" {problem}. Build the result with `jax.tree.map`, with zeros for pruned weights and"
        " `.astype(w.dtype)` on rounded ones."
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

    def blocks(equation: core.JaxprEqn) -> bool:
        if equation.primitive.name == "convert_element_type":  # A gradient underflows in a byte.
            return equation.params["new_dtype"].itemsize == 1
        return bool(is_rounded) and equation.primitive.name == "reduce_sum"

    flows = reached_outputs(backward.jaxpr, backward.jaxpr.invars[: len(is_computed)], blocks)
    used = {id(x) for equation in forward.jaxpr.eqns for x in equation.invars}
    for i, (path, w) in enumerate(jax.tree.leaves_with_path(view)):
        # A leaf may be dropped, or tied to another.
        needs_gradient = is_computed[i] and id(forward.jaxpr.invars[i]) in used
        if not flows[i] and w.dtype.itemsize > 1 and (needs_gradient or not any(flows)):
            name = jax.tree_util.keystr(path) or "the weights"
            raise ValueError(
                f"No gradient flows through `compress` to {name}, as with plain rounding, so"
                " training could not prepare for it. Declare a straight-through rule:"
                " `sam_optax.compression.straight_through(jnp.round)`, or"
                " `w + jax.lax.stop_gradient(rounded - w)` in your own function."
            )
