"""What a rule may ask about the update that it is in."""

from typing import Any

import jax

from sam_optax._guards.arguments import ScalarOrSchedule, value_at
from sam_optax._numerics import Tree, norms
from sam_optax._numerics.arithmetic import add_scaled, cast_like, keep_if
from sam_optax._numerics.mesh_axes import Axes


class Step:
    """The last argument of a rule. The frame makes it.

    Its norms and projections run over the whole model, also where `shard_map` splits that, and they
    neither overflow nor underflow.

    Attributes:
        count: How many updates came before this one.
        radius: The `rho` of the latest second gradient, this step's included.
        age: How many updates ago the last finite second gradient before this step was taken, or
            `None` if the state keeps no `age`.
        param_axes: The axes over which `shard_map` has split the parameters; usually none.

    Example:
        >>> import jax.numpy as jnp
        >>> from sam_optax import frame
        >>> def normalised(g, g_s, memory, step):
        ...     return frame.divide(g_s, step.norm(g_s)), memory
        >>> tx, w = frame.method(normalised), jnp.array(4.0)
        >>> round(float(tx.update(w, tx.init(w), w, grad_fn=lambda w: w)[0]), 2)
        1.0
    """

    def __init__(
        self,
        state: Any,
        param_axes: Axes,
        is_finite: Any = True,
        g: tuple[Tree, Tree] = (None, None),
    ) -> None:
        self.count: jax.Array = state.step
        self.radius: jax.Array = state.radius
        self.age: jax.Array | None = getattr(state, "age", None)
        self.param_axes = param_axes
        self._is_finite, (self._g, self._g_as_given) = is_finite, g

    def value(self, name: str, setting: ScalarOrSchedule) -> jax.Array:
        """A number, or a schedule's value on this step.

        Args:
            name: The setting's name, for the error if a schedule gives no number ≥ 0.
            setting: A number or an Optax schedule.
        """
        return value_at(name, setting, self.count, self.radius.dtype)

    def norm(self, tree: Tree) -> jax.Array:
        """The Euclidean norm of a whole tree, or zero if that is subnormal.

        Args:
            tree: A tree split over the devices as the parameters are.
        """
        return norms.norm(tree, self.param_axes)

    def add_and_norm(self, tree: Tree, factor: Any, other: Tree) -> tuple[Tree, jax.Array]:
        """`tree + factor · other` and its norm, which is taken without writing the sum to memory.

        Args:
            tree: A tree split over the devices as the parameters are.
            factor: A scalar.
            other: A tree of the same shapes.
        """
        size = norms.norm(norms.unevaluated_sum(tree, factor, other), self.param_axes)
        return add_scaled(tree, factor, other), size

    def orthogonal_part(self, tree: Tree, to: Tree) -> tuple[Tree, jax.Array]:
        """The part of `tree` orthogonal to `to`, and the signed length of the part along it.

        Args:
            tree: The tree to split.
            to: The direction. If it is zero, all of `tree` is orthogonal to it.
        """
        size, length = norms.projection(tree, to, self.param_axes)
        return norms.without_part_along(tree, to, size, length), length

    def round_off_angle(self) -> Any:
        """The angle between `g` and `g_s` that the rounding of their dtypes can account for."""
        return norms.round_off_angle(cast_like(self._g, self._g_as_given), self.param_axes)

    def if_finite(self, new: Tree, old: Tree) -> Tree:
        """`new` if this step's gradients are finite, else `old`, in the dtypes of `old`.

        The frame does this to all of the memory. Call it yourself only to go on computing from
        what will really be stored.

        Args:
            new: The next value of a part of the memory.
            old: Its value before this step.
        """
        return keep_if(self._is_finite, new, old)
