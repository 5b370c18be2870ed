"""Several ascent steps for SAM's inner maximisation."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import optax

from sam_optax._ascents import Climb, as_ascent
from sam_optax._ascents.dual_norm import steepest
from sam_optax._guards.arguments import Scalar, check_integer, check_number, require_params
from sam_optax._numerics import Tree, is_traced
from sam_optax._numerics.arithmetic import (
    add_scaled,
    divide,
    flag_unless,
    scalar_dtype,
    scale,
    widen,
)
from sam_optax._numerics.mesh_axes import Axes
from sam_optax._numerics.norms import norm
from sam_optax._params.views import select


def projected_ascent(
    steps: int = 3, *, step_size: Scalar = 1.0, p: float = 2.0
) -> optax.GradientTransformationExtraArgs:
    """Several steps of steepest ascent, each projected back on the ball.

    From `ε = 0`, `steps` times: `ε ← Π(ε + step_size·ρ·d(∇L(w + ε)))`, where `d` is
    `dual_norm_ascent(p)` and `Π` projects on `‖ε‖_p ≤ ρ`. It takes `steps − 1` gradients of its
    own, which a method's `num_second_grads` does not count. No state. See `multistep_sam` for the
    source.

    Args:
        steps: How many steps. With the default `step_size`, 1 is `dual_norm_ascent(p)`.
        step_size: The length of a step as a fraction of `rho`.
        p: 2 or `math.inf`, the norms whose projections have a closed form.

    Returns:
        A transformation from `g` to `ε̂/ρ`. Its `update` needs `params` and the keywords `rho` and
        `grad_fn`, which every method supplies.

    Example:
        >>> import jax.numpy as jnp, sam_optax
        >>> ascent = sam_optax.projected_ascent(steps=2)
        >>> w = jnp.array([3.0, 4.0])  # The loss is ‖w‖²/2.
        >>> direction, state = ascent.update(w, ascent.init(w), w, rho=0.1, grad_fn=lambda w: w)
        >>> [round(x, 2) for x in direction.tolist()]
        [0.6, 0.8]
    """
    check_integer("steps", steps, 3, least=1)
    check_number("step_size", step_size, 0.5, "a finite number > 0", lambda x: 0 < x < math.inf)
    expected = "2 or `math.inf`, since no other ball has a closed-form projection"
    check_number("p", p, 2.0, expected, lambda x: x in (2, math.inf))
    if is_traced(p):
        raise TypeError("`p` must be concrete: under `inject_hyperparams`, add `static_args='p'`.")

    def project(d: Tree, axes: Axes) -> Tree:
        if p == 2:
            return divide(d, jnp.maximum(norm(d, axes), 1))
        return jax.tree.map(lambda x: x / jnp.maximum(jnp.abs(x), 1), d)

    def climb(g: Tree, state: optax.OptState, w: Tree, axes: Axes, **extra_args: Any) -> Climb:
        require_params(w, "`projected_ascent`")
        rho, grad_fn = extra_args.get("rho"), extra_args.get("grad_fn")
        if rho is None or grad_fn is None:
            raise ValueError(
                "`projected_ascent` takes gradients of its own, so `update` needs `grad_fn=` and"
                " `rho=`. As the `ascent=` of a method it is given both."
            )

        def one_more(_: Any, so_far: Climb) -> Climb:
            slope = widen(select(grad_fn(add_scaled(w, rho, so_far.direction)), g))
            unit = steepest(slope, p, axes)
            moved = project(add_scaled(so_far.direction, step_size, unit.direction), axes)
            # The sign of an infinite slope is finite, so the direction would not show it.
            return Climb(flag_unless(jnp.isfinite(unit.size), moved), so_far.size + unit.size)

        first = steepest(g, p, axes)
        length = jnp.minimum(jnp.asarray(step_size, scalar_dtype(g)), 1)
        result = Climb(scale(length, first.direction), first.size)
        if is_traced(steps):
            return jax.lax.fori_loop(1, jnp.asarray(steps, jnp.int32), one_more, result)
        # Unrolled, since on CPU XLA runs convolutions slowly inside a loop.
        for i in range(1, int(steps)):
            result = one_more(i, result)
        return result

    return as_ascent(climb)
