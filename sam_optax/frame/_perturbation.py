"""From a gradient to `w + ε̂`. The methods and every other way in perturb the weights here."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax

from sam_optax._ascents import Climb, climb_of
from sam_optax._ascents.dual_norm import dual_norm_ascent
from sam_optax._guards import SetupError
from sam_optax._guards.arguments import ScalarOrSchedule, check_schedulable, value_at
from sam_optax._guards.named_axes import resolve_param_axes
from sam_optax._numerics import Tree
from sam_optax._numerics.arithmetic import (
    add_scaled,
    flag_unless,
    is_float,
    keep_if,
    round_without_bias,
    scalar_dtype,
    scale,
    widen,
)
from sam_optax._numerics.mesh_axes import Axes, AxisName
from sam_optax._numerics.norms import norm
from sam_optax._params.views import Mask, apply_mask, floats, is_none, merge, others, select
from sam_optax._state import PerturbationState, method_states
from sam_optax.frame._steering import refuse_auto

GradFn = Callable[[Tree], Tree]


class MaskedAscent:
    """`ascent`, by default `g/‖g‖`, for whole trees of gradients and parameters."""

    def __init__(self, ascent: optax.GradientTransformation | None, mask: Mask) -> None:
        self._ascent, self._mask = dual_norm_ascent() if ascent is None else ascent, mask
        self._climb = climb_of(self._ascent)

    def init(self, params: Tree) -> optax.OptState:
        state = self._ascent.init(widen(perturbed_leaves(self._mask, params)))
        if jax.tree.leaves(state) and method_states(state):
            raise ValueError(
                "`ascent` holds a method or a perturbation, which has a radius of its own. Pass"
                " just a direction, such as `ascent=sam_optax.adaptive_ascent()`."
            )
        return state

    def climb(
        self,
        grads: Tree,
        state: optax.OptState,
        params: Tree,
        param_axes: Axes,
        radius: Any,
        grad_fn: GradFn | None,
    ) -> Climb:
        """The direction is a view of the perturbed leaves. The size speaks for all of `grads`."""
        whole = grads if params is None else params
        w = widen(perturbed_leaves(self._mask, whole))
        climb = Climb(w, jnp.zeros((), jnp.float32), state)
        if jax.tree.leaves(w):
            climb = self._climb(
                widen(select(grads, w)),
                state,
                None if params is None else w,
                param_axes,
                rho=radius,
                grad_fn=grad_fn and (lambda moved: select(grad_fn(moved_to(moved, whole)), w)),
            )
        if self._mask is None:
            return climb
        rest = norm(others(select(grads, floats(whole)), w), param_axes)
        return climb._replace(size=flag_unless(jnp.isfinite(rest), climb.size))


def perturbed_leaves(mask: Mask, params: Tree) -> Tree:
    """The view of the leaves that `mask` selects."""
    view = floats(params)
    selected = view if mask is None else apply_mask(mask, view, params)
    if jax.tree.leaves(view) and not jax.tree.leaves(selected):
        raise SetupError(
            "`mask` selects no floating-point leaf, so nothing is perturbed and this is not SAM."
            " It must be True on the leaves to perturb; leave it out to perturb them all."
        )
    return selected


def perturb(params: Tree, radius: jax.Array, climb: Climb, is_cheap: bool = False) -> Tree:
    """`w + ε̂` in each leaf's dtype, to take a gradient at."""
    epsilon = scale(radius, climb.direction)
    if is_cheap:
        # A sub-batch may hold no targets, and its loss be 0/0, where the batch's is sound.
        is_sound = jnp.isfinite(climb.size)
        epsilon = jax.tree.map(lambda x: jnp.where(is_sound, x, 0), epsilon)
    return moved_to(add_scaled(select(params, epsilon), 1, epsilon), params)


def moved_to(point: Tree, params: Tree) -> Tree:
    """`merge`, but leaves of under 32 bits reach the wider view `point` on average.

    Rounding to the nearest would lose most of `ε̂`, whose entries are smaller than their gaps.
    """

    def rounded(x: Any, w: Any) -> Any:
        is_coarse = x is not None and is_float(w) and jnp.result_type(w).itemsize < 4
        return round_without_bias(x.astype(jnp.float32), w.dtype) if is_coarse else x

    return merge(jax.tree.map(rounded, point, params, is_leaf=is_none), params)


def perturbation(
    rho: ScalarOrSchedule = 0.05,
    *,
    ascent: optax.GradientTransformation | None = None,
    mask: Mask = None,
) -> optax.GradientTransformationExtraArgs:
    """SAM's perturbation alone: `ε̂ = ρ · ascent(g)`.

    Args:
        rho: The radius, or an Optax schedule of the step, counted from 0.
        ascent: Any Optax transformation that maps `g` to a direction *up* the loss; by default
            `dual_norm_ascent()`. It gets its inputs in float32 at least, with `None` in place of
            the leaves that are not perturbed.
        mask: The leaves to perturb, as in `optax.masked`: a tree or prefix tree of bools, or a
            function of the parameters that returns one. The others get exactly zero and stay out
            of the norm.

    Returns:
        A transformation from `g` to `ε̂`, which `optax.apply_updates` adds to the parameters. For
        weights of 16 bits its `update` needs them too, to round `ε̂` to their gaps.

    Example:
        >>> import jax.numpy as jnp, sam_optax
        >>> climb = sam_optax.perturbation(rho=0.5)
        >>> g = jnp.array([3.0, 4.0])
        >>> epsilon, state = climb.update(g, climb.init(g))
        >>> [round(x, 2) for x in epsilon.tolist()]
        [0.3, 0.4]
    """
    refuse_auto(rho, "`perturbation`", "it takes no second gradient to steer by")
    check_schedulable("rho", rho, 0.05)
    masked = MaskedAscent(ascent, mask)

    def init(params: Tree) -> PerturbationState:
        step, radius = jnp.zeros((), jnp.int32), jnp.zeros((), scalar_dtype(floats(params)))
        value_at("rho", rho, step, radius.dtype)  # It checks a schedule while that is concrete.
        return PerturbationState(step, radius, masked.init(params))

    def update(
        updates: Tree,
        state: PerturbationState,
        params: Tree = None,
        *,
        grad_fn: GradFn | None = None,
        param_axes: AxisName = None,
        **_ignored: Any,
    ) -> tuple[Tree, PerturbationState]:
        axes = resolve_param_axes(param_axes, params)
        radius = value_at("rho", rho, state.step, state.radius.dtype)
        climb = masked.climb(updates, state.ascent_state, params, axes, radius, grad_fn)
        epsilon = scale(radius, climb.direction)
        if params is not None:
            epsilon = jax.tree.map(_lasting, epsilon, select(params, epsilon))
        elif any(g.dtype.itemsize < 4 for g in jax.tree.leaves(select(updates, epsilon))):
            raise ValueError(
                "Weights of 16 bits would round most of `ε̂` away, unless `perturbation` sees them."
                " Call `update(g, state, params)`."
            )
        ascent_state = keep_if(jnp.isfinite(climb.size), climb.state, state.ascent_state)
        state = PerturbationState(optax.safe_increment(state.step), radius, ascent_state)
        return merge(epsilon, merge(optax.tree.zeros_like(floats(updates)), updates)), state

    return optax.GradientTransformationExtraArgs(init, update)


def _lasting(epsilon: jax.Array, w: jax.Array) -> jax.Array:
    """A step that the user's own sum with a 16-bit `w` does not round away."""
    if w.dtype.itemsize >= 4:
        return epsilon
    moved = moved_to(add_scaled(w, 1, epsilon), w)
    return jnp.where(epsilon == 0, 0, add_scaled(moved, -1, w))
