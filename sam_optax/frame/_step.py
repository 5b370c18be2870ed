"""What a rule may ask about the step it is in. Each measurement is made once and then shared."""

import functools
from typing import Any

import jax
import jax.numpy as jnp

from sam_optax._guards.arguments import ScalarOrSchedule, value_at
from sam_optax._numerics import Tree, norms
from sam_optax._numerics.arithmetic import add_scaled, keep_if, scale
from sam_optax._numerics.dtypes import cast_like, widen
from sam_optax._numerics.inner_products import Blend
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

    def __init__(self, state: Any, batch_axes: Axes, param_axes: Axes) -> None:
        self.count: jax.Array = state.step
        self.radius: jax.Array = state.radius
        self.age: jax.Array | None = getattr(state, "age", None)
        self._batch_axes, self.param_axes = batch_axes, param_axes
        # Trees are known by their ids, and held so that no id is used again.
        self._blends: dict[int, tuple[Tree, Blend]] = {}
        self._guarded: dict[int, jax.Array] = {}
        self._evidence: dict[int, jax.Array] = {}
        self._gradients: list[Tree] = []
        self._watched: list[Tree] = []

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
        return self._note(norms.norm(self._blend(tree), self.param_axes), tree)

    def add_and_norm(self, tree: Tree, factor: Any, other: Tree) -> tuple[Tree, jax.Array]:
        """`tree + factor · other` and its norm, which is taken without writing the sum to memory.

        Args:
            tree: A tree split over the devices as the parameters are.
            factor: A scalar.
            other: A tree of the same shapes.
        """
        source = self._blend(tree)
        blend = Blend(
            (*source.trees, other), (*source.weights, jnp.asarray(factor, self.radius.dtype))
        )
        size = self._note(norms.norm(blend, self.param_axes), tree)
        return add_scaled(tree, factor, other), size

    def orthogonal_part(self, tree: Tree, to: Tree) -> tuple[Tree, jax.Array]:
        """The part of `tree` orthogonal to `to`, and the signed length of the part along it.

        Args:
            tree: The tree to split.
            to: The direction. If it is zero, all of `tree` is orthogonal to it.
        """
        size, length = norms.projection(self._blend(tree), self._blend(to), self.param_axes)
        return norms.without_part_along(tree, to, size, length), self._note(length, tree, to)

    def round_off_angle(self) -> Any:
        """The angle between `g` and `g_s` that the rounding of their dtypes can account for."""
        return norms.round_off_angle(self._blend(self._gradients[0]).trees, self.param_axes)

    def if_finite(self, new: Tree, old: Tree) -> Tree:
        """`new` if this step's gradients are finite, else `old`, in the dtypes of `old`.

        The frame does this to all of the memory. Call it yourself only to go on computing from
        what will really be stored.

        Args:
            new: The next value of a part of the memory.
            old: Its value before this step.
        """

        def guard(n: Any, o: Any) -> jax.Array:
            if n is o or id(n) in self._guarded:
                return cast_like(n, o)
            kept = keep_if(self._finite, n, o)
            return self._guarded.setdefault(id(kept), kept)

        return jax.tree.map(guard, new, old)

    def _average(self, local: Tree, *, watch: bool = True) -> Tree:
        """A gradient's mean over the shards, widened. XLA drops it if nothing uses it."""
        if self._batch_axes:
            share = 1 / jax.lax.axis_size(self._batch_axes)
            total = jax.lax.psum(local, self._batch_axes)
            mean, blend = scale(share, total), Blend((total,), (share,))
        else:
            # Under FSDP, XLA would otherwise mix the leaves' all-reduces with those of their sums.
            mean, blend = widen(local), Blend((jax.lax.optimization_barrier(local),))
        self._blends[id(mean)] = mean, blend
        self._gradients.append(mean)
        self._watched += [mean] * watch
        return mean

    def _blend(self, tree: Tree) -> Blend:
        return self._blends[id(tree)][1] if id(tree) in self._blends else Blend((tree,))

    def _note(self, scalar: jax.Array, *trees: Tree) -> jax.Array:
        """Remembers that `scalar` is finite only if `trees` are."""
        for tree in trees:
            if id(tree) in self._blends:
                self._evidence.setdefault(id(tree), scalar)
        return scalar

    @functools.cached_property
    def _finite(self) -> jax.Array:
        """Whether the gradients are finite. It takes a pass only if the rule has made none."""
        sizes = [
            self._evidence[id(g)] if id(g) in self._evidence else self.norm(g)
            for g in self._watched
        ]
        return jnp.isfinite(jnp.stack(sizes)).all()
