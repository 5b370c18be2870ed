"""One training step, from the loss to the new parameters. The adapters share `prepare_update`."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax

from sam_optax._guards.arguments import check_arrays_only
from sam_optax._guards.inspection import Gradient
from sam_optax._guards.named_axes import bound_axes
from sam_optax._numerics import Tree, is_staging
from sam_optax._numerics.mesh_axes import AxisName, as_local, batch_mean
from sam_optax._params.views import floats, merge, select, trained_weights, zeros_like
from sam_optax._state import method_states
from sam_optax._training.chain import check_keywords, checked_update, is_used, refuse_unused
from sam_optax._training.cuts import Cuts, cut_gradients
from sam_optax._training.loss import Loss, loss_of
from sam_optax._training.programs import traced_once
from sam_optax._training.subbatch import Fraction
from sam_optax.frame._gradients import Gradients, Reply

_USAGE = "step(tx, loss_fn, params, state, batch)"


def step(
    tx: optax.GradientTransformation,
    loss_fn: Callable[..., Any],
    params: Tree,
    state: optax.OptState,
    *args: Any,
    has_aux: bool = False,
    ascent_fraction: Fraction | None = None,
    ascent_args: Callable[..., Any] | None = None,
    microbatches: int | None = None,
    microbatch_weight: Callable[..., Any] | None = None,
    axis_name: AxisName = None,
    **extra_args: Any,
) -> tuple[Tree, optax.OptState, Any]:
    """One training step of `tx` on `loss_fn(params, *args)`. It takes every gradient itself.

    It is a pure function, to be called inside your own `jax.jit`. With a plain optimiser it takes a
    plain step, and ignores the keywords for the ascent.

    Args:
        tx: The whole optimiser, such as `optax.chain(sam_optax.sam(0.05), optax.adamw(1e-3))`.
        loss_fn: Returns the scalar loss, or `(loss, aux)`.
        params: A tree of arrays. Those that are `frozen`, or not floating-point, stay as they are.
        state: The optimiser's state, at first `tx.init(params)`.
        *args: The batch, as one tree or as several arguments such as `x, y`, and then whatever else
            the loss takes, such as a key or BatchNorm's statistics. Only the batch is ever cut.
        has_aux: Whether `loss_fn` returns `(loss, aux)`.
        ascent_fraction: For a cheap ascent: the share of the batch that `ε̂` is made from, as in
            `subbatch`, with other rows on each step. `"auto"` chooses the share, and takes the
            whole batch if a part would save nothing.
        ascent_args: The general form of that: from `args` to a tuple of those that `ε̂` is made
            with, such as `lambda batch, key: (shorter(batch), key)`.
        microbatches: Cuts the batch into this many parts, and accumulates their gradients in the
            memory of one. Part `i` has examples `i`, `i + microbatches`, and so on. It gets
            `jax.random.fold_in(key, i)` for each key in `args`, the same in every pass. After
            the batch, `uint32` arrays that end like `jax.random.PRNGKey`'s count as keys too.
            What in the aux has the form of such an argument, as new statistics have, is the parts'
            mean. The rest is stacked on a new leading axis.
        microbatch_weight: From a part of each of the batch's arguments to that part's weight, such
            as its count of tokens, for a loss that divides by that. A part of weight 0 adds
            nothing, even if its loss is 0/0. With `axis_name` each shard's loss is also multiplied
            by its weight over the mean one.
        axis_name: The data-parallel axis of `pmap`, `shard_map` or `vmap`; give the method the
            same. `loss_fn` is then the shard's own loss, and the gradients are averaged. The loss
            and aux that come back stay local, and the loss's `pmean` is the whole batch's.
        **extra_args: Passed to `tx.update`, such as `refresh`. One that nothing uses is an error.
            An optimiser that wants `value`, `grad` or `value_fn` gets them without this.

    Returns:
        The new parameters, the new state, and the loss or `(loss, aux)`. Those come from the old
        parameters `w` if the method needs the whole batch's gradient there, and otherwise, as for
        `sam` with a cheap ascent, from `w + ε̂`.

    Raises:
        SetupError: If the method is not first in its chain or not the only one, or if `loss_fn`
            does not use the parameters that it is given.

    Example:
        >>> import jax.numpy as jnp, optax, sam_optax
        >>> tx, w = optax.chain(sam_optax.sam(rho=0.5), optax.sgd(1.0)), jnp.array(1.0)
        >>> w, state, loss = sam_optax.step(tx, lambda w, x: x * w**2, w, tx.init(w), 1.0)
        >>> float(loss), float(w)  # 1 minus the slope at 1.5
        (1.0, -2.0)
    """
    if not hasattr(tx, "update") or not hasattr(tx, "init"):
        raise TypeError(f"Call `{_USAGE}`, but `tx` is a {type(tx).__name__}.")
    check_keywords(loss_fn, args, extra_args, _USAGE)
    check_arrays_only(params)
    loss = loss_of(loss_fn, has_aux, axis_name)
    cuts = Cuts(ascent_fraction, ascent_args, microbatches, microbatch_weight)
    g, gradients, keywords = prepare_update(tx, loss, params, state, args, extra_args, cuts)
    updates, state = checked_update(tx, gradients, g, state, params, **keywords)
    view = floats(params)
    params = merge(optax.apply_updates(view, select(updates, view)), params)
    value, aux, _ = gradients.reply.aux
    return params, state, (value, aux) if has_aux else value


def prepare_update(
    tx: optax.GradientTransformation,
    loss: Loss,
    params: Tree,
    state: optax.OptState,
    args: tuple,
    keywords: dict[str, Any],
    cuts: Cuts,
    *,
    needs_grads: bool = False,
    aux_is_from_w: bool = True,
    model_state: tuple = (),
) -> tuple[Tree, Gradients, dict[str, Any]]:
    """`g`, and what else to give `checked_update`, after which the reply's aux has the `Outputs`.

    With a cheap ascent `g` is only zeros, unless `needs_grads`.
    """
    axes, w, keywords = bound_axes(loss.axis_name), trained_weights(params), dict(keywords)
    whole: Gradient = functools.partial(loss.gradient, args=args)
    cheap = cost = None
    if any(x is not None for x in cuts):
        whole, cheap, cost = cut_gradients(loss, w, state, args, cuts, model_state)
    if is_staging():
        whole, cheap = traced_once(whole), cheap and traced_once(cheap)
    reply = Reply()
    gradients = Gradients(
        whole,
        cheap=cheap,
        cheap_cost=cost,
        cheap_is_optional=cuts.ascent_fraction == "auto",
        aux_to=reply if cheap else None,
        aux_is_from_w=aux_is_from_w or not cheap,
        refresh=keywords.pop("refresh", None),
        axis_name=loss.axis_name,
        param_axes=keywords.pop("param_axes", None),
        reply=reply,
    )

    def value_fn(point: Tree) -> jax.Array:
        """The shards' mean loss. Its gradient is their mean too, which `pmap` would not make it."""
        fixed = jax.lax.stop_gradient(point)
        view, outputs = whole(as_local(fixed, axes))
        view, value = batch_mean((view, outputs.loss), axes)
        return value + optax.tree.vdot(view, optax.tree.sub(floats(point), floats(fixed))).real

    # What some optimisers want. Beside a cheap ascent, `value` and `grad` are zeros if unused.
    zeros = zeros_like(w)
    given = {"value": jnp.zeros(()), "grad": zeros, "value_fn": value_fn, **keywords}
    for name in keywords:
        if not is_used([name], tx, zeros, state, params, given):
            refuse_unused(name)
    stand_ins = {"value", "grad"} - keywords.keys()
    if cheap and not needs_grads and not is_used(stand_ins, tx, zeros, state, params, given):
        reply.sent = zeros
        return zeros, gradients, given

    view, outputs = whole(as_local(w, axes))
    local, mean = merge(view, zeros), merge(batch_mean(view, axes), zeros)
    given |= {"value": batch_mean(outputs.loss, axes), "grad": mean, **keywords}
    reply.aux = None if cheap else outputs
    # A method averages for itself, after each shard has made its own perturbation.
    reply.sent = local if method_states(state) else mean
    return reply.sent, gradients, given
