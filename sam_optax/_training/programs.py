"""A function traced once, so that it can be run again anywhere with no Python side effect."""

from collections.abc import Callable
from typing import Any

import jax
from jax.extend import core

from sam_optax._numerics import INLINE, Tree, is_traced
from sam_optax._params.views import floats, merge, with_values


def traced_once(gradient: Callable[[Tree], Any]) -> Callable[[Tree], Any]:
    """`gradient`, however many passes use it. It leaves no call in the program."""
    traced = jax.jit(lambda params: hide_constants(gradient(params)), inline=INLINE)
    # The `merge` drops weak types, which would make it trace again.
    return lambda params: show_constants(traced(merge(floats(params), params)))


def as_program(function: Callable[[Tree], Tree], argument: Tree) -> jax.tree_util.Partial:
    """`function` as a pytree, whose leaves are the traced values that it closes over.

    A rule of `jax.custom_vjp` may run after the trace that made those values has ended, and outside
    the contexts that the caller entered. So it must be handed the values, and not run user code.
    """
    closed, shapes = jax.make_jaxpr(lambda x: function(x), return_shape=True)(argument)
    known = [None if is_traced(x) else x for x in closed.consts]
    # Newer JAX keeps the constants in the jaxpr itself, where the traced ones would leak.
    jaxpr, structure = core.ClosedJaxpr(closed.jaxpr, known).jaxpr, jax.tree.structure(shapes)

    def run(traced: list, argument: Tree) -> Tree:
        program = core.ClosedJaxpr(jaxpr, with_values(traced, known))
        return jax.tree.unflatten(structure, core.jaxpr_as_fun(program)(*jax.tree.leaves(argument)))

    return jax.tree_util.Partial(run, [x if is_traced(x) else None for x in closed.consts])


@jax.tree_util.register_static
class _Constant:
    def __init__(self, value: Any) -> None:
        self.value = value


def hide_constants(tree: Tree) -> Tree:
    """`tree` as a program can return it, with strings and Python numbers in its structure."""
    return jax.tree.map(lambda x: x if isinstance(x, jax.Array) else _Constant(x), tree)


def show_constants(tree: Tree) -> Tree:
    def is_hidden(x: Any) -> bool:
        return isinstance(x, _Constant)

    return jax.tree.map(lambda x: x.value if is_hidden(x) else x, tree, is_leaf=is_hidden)
