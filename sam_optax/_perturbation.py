"""The perturbation as a transformation of its own: g → ε̂."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from sam_optax._ascents.masked import GradFn, MaskedAscent
from sam_optax._guards.arguments import ScalarOrSchedule, check_schedulable, value_at
from sam_optax._guards.named_axes import resolve_param_axes
from sam_optax._numerics import Tree
from sam_optax._numerics.arithmetic import add_scaled, keep_if, scale
from sam_optax._numerics.dtypes import scalar_dtype
from sam_optax._numerics.mesh_axes import AxisName
from sam_optax._params.masks import Mask
from sam_optax._params.views import displace, floats, merge, select
from sam_optax.frame._auto_radius import refuse_auto


class PerturbationState(NamedTuple):
    """The state of `perturbation`.

    Attributes:
        step: How many updates have been made.
        radius: The `rho` of the last one.
        ascent_state: The ascent's own state.
    """

    step: jax.Array
    radius: jax.Array
    ascent_state: optax.OptState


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
        ascent_state = keep_if(jnp.isfinite(climb.size), climb.state, state.ascent_state)
        zeros = merge(optax.tree.zeros_like(floats(updates)), updates)
        epsilon = scale(radius, climb.direction)
        if params is not None:
            w = select(params, epsilon)
            epsilon = jax.tree.map(_lasting, w, epsilon)
        elif any(g.dtype.itemsize < 4 for g in jax.tree.leaves(select(updates, epsilon))):
            raise ValueError(
                "Weights of 16 bits would round most of `ε̂` away, unless `perturbation` sees them."
                " Call `update(g, state, params)`."
            )
        state = PerturbationState(optax.safe_increment(state.step), radius, ascent_state)
        return merge(epsilon, zeros), state

    return optax.GradientTransformationExtraArgs(init, update)


def _lasting(w: jax.Array, epsilon: jax.Array) -> jax.Array:
    """A step that the user's own sum with a 16-bit `w` does not round away."""
    if w.dtype.itemsize >= 4:
        return epsilon
    return jnp.where(epsilon == 0, 0, add_scaled(displace(w, epsilon), -1, w))
