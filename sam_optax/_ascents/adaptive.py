"""ASAM's ascent."""

from typing import Any

import jax
import jax.numpy as jnp
import optax

from sam_optax._ascents import Climb, as_ascent
from sam_optax._ascents.dual_norm import check_p, steepest
from sam_optax._guards.arguments import Scalar, check_number, require_params
from sam_optax._numerics import Tree
from sam_optax._numerics.mesh_axes import Axes
from sam_optax._params.roles import has_role
from sam_optax._params.views import Mask, apply_mask, is_none


def adaptive_ascent(
    p: Scalar = 2.0, eta: Scalar = 0.01, *, adapt: Mask = None, stacked: Mask = None
) -> optax.GradientTransformationExtraArgs:
    """ASAM's ascent, which measures each entry of the perturbation against its own weight.

    `T·d(T·g)`, where `d` is `dual_norm_ascent(p)` and `T = |w| + eta` on the adapted leaves, 1 on
    the others. With `eta=0` and every leaf adapted, it commutes with any rescaling of the weights
    that leaves the network's function alone. No gradient, no state. See `asam` for the source.

    Args:
        p: As in `dual_norm_ascent`.
        eta: Keeps weights near zero perturbable.
        adapt: The leaves to adapt, given like a `mask`; `True` adapts all. By default, those of two
            or more dimensions, those named `scale` or `weight`, and the scales of normalisation
            layers, but no `bias` and none of those layers' shifts.
        stacked: The leaves whose first axis counts layers, as after `nn.scan` or `nnx.vmap`, given
            like a `mask`. The result is that of the same layers kept apart.

    Returns:
        A transformation from `g` to `ε̂/ρ`. Its `update` needs `params`.

    Example:
        >>> import jax.numpy as jnp, sam_optax
        >>> ascent = sam_optax.adaptive_ascent(eta=0, adapt=True)
        >>> g, w = jnp.array([3.0, 2.0]), jnp.array([1.0, 2.0])
        >>> direction, state = ascent.update(g, ascent.init(w), w)
        >>> [round(x, 2) for x in direction.tolist()]
        [0.6, 1.6]
    """
    check_p(p)
    check_number("eta", eta, 0.01)

    def climb(g: Tree, state: optax.OptState, w: Tree, axes: Axes, **_: Any) -> Climb:
        require_params(w, "`adaptive_ascent`")
        weights = has_role(w, "matrix", "scale", "norm scale", stacked=stacked)
        adapted = apply_mask(weights if adapt is None else adapt, w, w, "adapt")

        def times_t(view: Tree) -> Tree:
            return jax.tree.map(
                # An infinite entry, as in a mask kept among the weights, has no gradient to scale.
                lambda a, x: x if a is None else jnp.where(jnp.isinf(a), 0, jnp.abs(a) + eta) * x,
                adapted,
                view,
                is_leaf=is_none,
            )

        unit = steepest(times_t(g), p, axes)
        return Climb(times_t(unit.direction), unit.size)

    return as_ascent(climb)
