"""`check_setup`: the real step, run a few times, for what no trace can show."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from sam_optax._guards import SetupError
from sam_optax._guards.arguments import check_arrays_only
from sam_optax._guards.inspection import check_gradient_function, follow
from sam_optax._numerics import Tree, is_always
from sam_optax._numerics.arithmetic import add_scaled, is_float
from sam_optax._numerics.mesh_axes import Axes, AxisName, batch_mean
from sam_optax._numerics.norms import norm
from sam_optax._params.views import floats, is_numeric, merge, trained_weights, zeros_like
from sam_optax._state import is_offset, method_states
from sam_optax._training.chain import ORDER, update_with
from sam_optax._training.cuts import find_batch
from sam_optax._training.loss import Loss, loss_and_aux, loss_of
from sam_optax._training.microbatches import Weight, accumulated, with_new_keys
from sam_optax._training.step import step
from sam_optax._training.subbatch import count_examples, share_of_batch
from sam_optax.frame._door import Frozen, Method
from sam_optax.frame._gradients import Gradients, no_function
from sam_optax.frame._offset_method import eval_params
from sam_optax.frame._perturbation import perturbed_leaves
from sam_optax.frame._steering import auto_settings

_STEPS, _MOST_STEPS = 3, 256


@dataclasses.dataclass(frozen=True)
class SetupReport:
    """What a sound set-up does. Printing it gives a few lines.

    Attributes:
        method: The name of the function that made the method.
        radius: Its `rho` on the last of the trial steps.
        is_steered: Whether that is `rho="auto"` or `"held_out"`, which starts tiny and grows.
        perturbed_leaves: How many arrays are perturbed.
        leaves: How many floating-point arrays there are.
        perturbed_parameters: How many numbers are perturbed.
        parameters: How many floating-point numbers there are.
        gradients_per_step: The mean from `start_step` on, if the method's counter decides. A
            cheap ascent counts by its share of the batch.
        start_step: The first step with a second gradient.
        state_bytes: The size of the whole optimiser's state.
        method_state_bytes: The method's share of that.

    Example:
        >>> import jax.numpy as jnp, optax, sam_optax
        >>> tx = optax.chain(sam_optax.looksam(k=4), optax.sgd(0.1))
        >>> sam_optax.check_setup(tx, jnp.ones(3), lambda w: w @ w).gradients_per_step
        1.25
    """

    method: str
    radius: float
    is_steered: bool
    perturbed_leaves: int
    leaves: int
    perturbed_parameters: int
    parameters: int
    gradients_per_step: float
    start_step: int
    state_bytes: int
    method_state_bytes: int

    def __str__(self) -> str:
        radius = "a radius that steers itself" if self.is_steered else f"radius {self.radius:.3g}"
        start = f", from step {self.start_step:,}" if self.start_step else ""
        return (
            f"Method: {self.method}, with {radius}{start}\n"
            f"Perturbed: {self.perturbed_leaves:,} of {self.leaves:,} leaves,"
            f" {self.perturbed_parameters:,} of {self.parameters:,} parameters\n"
            f"Gradients a step: {self.gradients_per_step:.3g}\n"
            f"State: {self.state_bytes:,} bytes, {self.method_state_bytes:,} of them the method's"
        )


def check_setup(
    tx: optax.GradientTransformation,
    params: Tree,
    loss_fn: Callable[..., Any],
    *args: Any,
    axis_name: AxisName = None,
    **extra_args: Any,
) -> SetupReport:
    """Runs `step` a few times, and says what it does or what is wrong with it.

    Beside what `step` refuses, it finds what only running can show: no method, no optimiser, a
    radius of 0, and weights that are not finite. If the step cuts the batch, it also compares
    gradients, and finds a loss that is no mean over examples and rows that refer to each other.

    Call it once, outside `jit` and any map over devices, with a batch that fits in memory whole.
    It changes nothing. A data-parallel set-up is run as one shard.

    Args:
        tx: The whole optimiser, as the training loop uses it.
        params: The parameters.
        loss_fn: The loss, as `step` takes it.
        *args: The batch and the loss's other arguments, as `step` takes them.
        axis_name: Any axes that `loss_fn` averages over, as synchronised BatchNorm does.
        **extra_args: The step's keywords, such as `has_aux`, `ascent_fraction` or `microbatches`.

    Returns:
        A `SetupReport`.

    Raises:
        SetupError: If the set-up would not train as SAM.

    Example:
        >>> import jax.numpy as jnp, optax, sam_optax
        >>> tx = optax.chain(sam_optax.sam(rho=0.05), optax.adamw(1e-3))
        >>> print(sam_optax.check_setup(tx, jnp.ones(3), lambda w: w @ w))
        Method: sam, with radius 0.05
        Perturbed: 1 of 1 leaves, 3 of 3 parameters
        Gradients a step: 2
        State: 40 bytes, 12 of them the method's
    """
    if not hasattr(tx, "init") or not hasattr(tx, "update") or not callable(loss_fn):
        raise TypeError("Call `check_setup(tx, params, loss_fn, batch)`, in that order.")
    w = trained_weights(params)
    sizes = [x.size for x in jax.tree.leaves(floats(w))]
    if not sizes:
        raise SetupError("`params` has no floating-point array. Pass the model's parameters.")
    check_arrays_only(params)
    start = tx.init(params)
    method = _method_in(tx, start, params)
    own_axes = tuple(jax.tree.leaves(method.axis_name))
    compiled = functools.partial(_as_one_shard, (*own_axes, *jax.tree.leaves(axis_name)))
    has_aux, passes = extra_args.get("has_aux", False), []
    keywords: dict[str, Any] = {
        "axis_name": own_axes or None,
        "refresh": None if method.wraps_optimizer else True,
    }

    @compiled
    def take_step(view: Tree, state: optax.OptState, sign: float) -> tuple[Tree, Any, jax.Array]:
        def watched_loss(w: Tree, *given: Any) -> Any:
            share = share_of_batch(given, args)
            jax.debug.callback(lambda: passes.append(share))
            value, aux = loss_and_aux(loss_fn(w, *given), has_aux, "loss_fn")
            # The indices make the loss the one shard's own, as a method with an `axis_name` wants.
            value = (sign + sum(map(jax.lax.axis_index, own_axes))) * value
            return (value, aux) if has_aux else value

        new, state, output = step(
            tx, watched_loss, merge(view, params), state, *args, **keywords | extra_args
        )
        return floats(new), state, batch_mean(output[0] if has_aux else output, own_axes)

    def run(sign: float) -> tuple[Tree, optax.OptState, float]:
        """The first move, the last state, and the mean cost of a step that climbs."""
        view, state, first = floats(params), start, None
        passes.clear()
        for taken in range(1, _MOST_STEPS + 1):
            view, state, value = take_step(view, state, sign)
            if sign > 0 and not np.isfinite(value + norm(view, ())):
                raise SetupError(
                    "The loss or the weights are not finite after a few steps. Check that `loss_fn`"
                    " and its gradient are finite at `params`, then lower `rho` or the step size."
                )
            if first is None or not norm(first, ()):
                new = (
                    floats(eval_params(state, merge(view, params)))
                    if method.wraps_optimizer
                    else view
                )
                first = add_scaled(trained_weights(new), -1, floats(w))
            if taken >= _STEPS and method_states(state)[0].step:  # It may wait for an accumulation.
                break
        jax.effects_barrier()
        return first, state, sum(passes) / taken

    loss = loss_of(loss_fn, has_aux)
    perturbed = perturbed_leaves(method.mask, Frozen(method.frozen, w).trained)
    if is_offset(own := method_states(start)[0]):
        perturbed = own.way_back()

    @compiled
    def check_loss_fn() -> None:
        """Only here does a loss that closes over the parameters hold the arrays it is given."""
        check_gradient_function(lambda p: loss.gradient(p, args), "loss_fn", w, perturbed)

    try:
        check_loss_fn()
        program = take_step.trace(floats(params), start, 1.0).jaxpr.jaxpr
    except NameError as error:
        error.add_note("If `loss_fn` averages over devices, pass `check_setup` that `axis_name=`.")
        raise
    if not any(follow(program, program.invars[-1:])[1][: len(jax.tree.leaves(floats(params)))]):
        raise SetupError(
            "No leaf is ever updated. `optax.freeze` and `optax.selective_transform` take a"
            " function for True, so give them a tree of bools: `freeze_mask=frozen(params)`."
        )
    move, state, cost = run(1.0)
    # Decay and noise cancel between the moves on the loss and on its negative.
    g = compiled(lambda w: loss.gradient(w, args)[0])(w)
    if optax.tree.vdot(g, add_scaled(move, -1, run(-1.0)[0])).real > 0:
        place = "inside" if method.wraps_optimizer else "after"
        raise SetupError(
            f"Updates go up the gradient: there is no optimiser {place} `{method.name}`, or there"
            " are two. Give every leaf one, such as `optax.adamw(1e-3)`."
        )
    parts, weight = extra_args.get("microbatches"), extra_args.get("microbatch_weight")
    if parts or extra_args.get("ascent_fraction"):
        _check_cutting(loss, w, args, parts, weight, compiled)
    # An injected schedule may start at 0.
    is_zero = is_numeric(method.rho) and is_always(method.rho, 0)
    if is_zero and not _has_injected_schedule(state):
        raise SetupError("`rho` is 0, so nothing is perturbed. Start at `rho=0.05`.")

    own = method_states(state)[0]
    return SetupReport(
        method=method.name,
        radius=float(own.radius),
        is_steered=auto_settings(method.rho) is not None,
        perturbed_leaves=len(jax.tree.leaves(perturbed)),
        leaves=len(sizes),
        perturbed_parameters=_size(perturbed),
        parameters=sum(sizes),
        gradients_per_step=1 + (cost - 1) / int(method.period),
        start_step=int(method.start_step),
        state_bytes=_bytes(state),
        method_state_bytes=_bytes(own) - _bytes(getattr(own, "inner_state", ())),
    )


def _method_in(tx: Any, state: optax.OptState, params: Tree) -> Method:
    if not method_states(state):
        raise SetupError(f"There is no SAM method in the chain. Put one first: {ORDER}.")
    idle, zeros = Gradients(no_function, is_rehearsal=True), zeros_like(trained_weights(params))
    # Not traced, so that injected settings are numbers. A fault shows again in the real step.
    with contextlib.suppress(Exception):
        update_with(idle, tx, zeros, state, params, {"value": 0.0})
    # Only `momentum_sam` can work inside a wrapper that passes no keywords on. It cannot reply.
    return idle.reply.method or Method(tx.update, None, wraps_optimizer=True, name="momentum_sam")


def _as_one_shard(axes: Axes, function: Callable) -> Any:
    for axis in dict.fromkeys(axes):
        function = jax.vmap(function, None, None, axis_name=axis, axis_size=1)
    return jax.jit(function)


def _size(tree: Tree) -> int:
    return sum(getattr(x, "size", 0) for x in jax.tree.leaves(tree))


def _has_injected_schedule(state: optax.OptState) -> bool:
    return any("rho" in x for _, x in optax.tree.get_all_with_path(state, "hyperparams_states"))


def _bytes(tree: Tree) -> int:
    return sum(getattr(x, "nbytes", 0) for x in jax.tree.leaves(tree))


_ROUND_OFF = 0.05  # As a share of the gradient. It allows for bfloat16.


def _check_cutting(
    loss: Loss, w: Tree, args: tuple, parts: int | None, weight: Weight | None, compiled: Callable
) -> None:
    """Compares the whole batch's gradient with the shuffled batch's, and with that of its `parts`.

    Dropout changes the gradient too, so only what goes well beyond a change of keys counts.
    """

    @compiled
    def whole(w: Tree, rows: jax.Array, draw: int) -> tuple[Tree, jax.Array, list]:
        given = find_batch(loss, w, args)
        given = given.with_batch(jax.tree.map(lambda x: _reordered(x, rows), given.batch))
        g, outputs = loss.gradient(w, with_new_keys(given, draw).all)
        return g, outputs.loss, [*filter(is_float, jax.tree.leaves(outputs.aux))]

    @compiled
    def in_parts(w: Tree) -> tuple[Tree, jax.Array, list]:
        g, outputs = accumulated(loss, w, find_batch(loss, w, args), parts, weight)(w)
        return g, outputs.loss, [*filter(is_float, jax.tree.leaves(outputs.aux))]

    def distance(other: Tree) -> float:
        return float(norm(add_scaled(other, -1, g), ()) / norm(g, ()))

    rows = np.arange(count_examples(args[0]))
    g, value, aux = whole(w, rows, 0)
    allowed = _ROUND_OFF + 2 * max(distance(whole(w, rows, draw)[0]) for draw in (1, 2, 3))
    if (off := distance(whole(w, np.random.default_rng(0).permutation(rows), 0)[0])) > allowed:
        raise SetupError(
            f"Shuffling the batch's rows changes the gradient by {off:.0%}, so they cannot be cut"
            " apart. The leading axis must be the examples, and no row may refer to another, as"
            " mixup's partners do: mix before the step, or cut the batch yourself with"
            " `ascent_args`. If the loss draws random numbers, pass their key as an argument."
        )
    if (parts or 1) == 1:  # An ascent needs no more than the direction.
        return
    cut, cut_value, cut_aux = in_parts(w)
    is_sum = norm(g, ()) > 1.4 * norm(cut, ()) and abs(value) > 1.4 * abs(cut_value)
    # BatchNorm sees each part alone, by design. Its aux does not shrink with the batch.
    has_statistics = any(
        x.ndim and x.shape in (y.shape, y.shape[1:]) for x, y in zip(aux, cut_aux, strict=True)
    )
    if is_sum or (distance(cut) > allowed and not has_statistics):
        raise SetupError(
            f"With `microbatches={parts}` the gradient is {distance(cut):.0%} off the true one."
            " The loss must be a mean over the examples, and not a sum or a comparison of them. If"
            " it divides by a count of tokens, give that count as `microbatch_weight`."
        )


def _reordered(x: Any, rows: jax.Array) -> Any:
    if not getattr(x, "shape", ()):
        return x
    x = jnp.asarray(x)
    sharding = jax.typeof(x).sharding
    return x.at[rows].get(out_sharding=sharding if sharding.mesh.explicit_axes else None)
