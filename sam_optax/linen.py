"""SAM for Flax Linen: a `TrainState` that hands the second gradient's function to the optimiser."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, Self

import optax

from sam_optax._guards import SetupError
from sam_optax._guards.arguments import check_arrays_only
from sam_optax._numerics import Tree
from sam_optax._numerics.mesh_axes import AxisName
from sam_optax._state import method_states, takes_second_gradients
from sam_optax._training.chain import (
    accepted,
    check_keywords,
    checked_update,
    held_still,
    is_used,
    take_named,
    warn_unless_method,
)
from sam_optax._training.cuts import Cuts
from sam_optax._training.loss import loss_of
from sam_optax._training.step import prepare_update
from sam_optax.frame._gradients import as_gradients, named_by

try:
    from flax.linen.fp8_ops import OVERWRITE_WITH_GRADIENT
    from flax.training import train_state
    from flax.training.dynamic_scale import DynamicScale
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(
        '`sam_optax.linen` and `sam_optax.nnx` need Flax: run `pip install ".[flax]"` in a clone'
        " of sam_optax.",
        name=error.name,
    ) from error

__all__ = ["TrainState"]


class TrainState(train_state.TrainState):
    """Flax's `TrainState`, with a whole training step, and an `apply_gradients` that knows SAM.

    It has the same fields, so it opens the same checkpoints. Subclass it to add more.

    Example:
        >>> import jax, jax.numpy as jnp, optax, sam_optax
        >>> tx = optax.chain(sam_optax.sam(rho=0.5), optax.sgd(1.0))
        >>> params = {"w": jnp.array(1.0)}
        >>> state = sam_optax.linen.TrainState.create(apply_fn=None, params=params, tx=tx)
        >>> state, loss = state.take_step(lambda p: p["w"] ** 2)
        >>> float(state.params["w"])  # 1 minus the slope at 1.5
        -2.0
    """

    def take_step(
        self, loss_fn: Callable[..., Any], *args: Any, **keywords: Any
    ) -> tuple[Self, Any]:
        """`sam_optax.step` on `tx`, `params` and `opt_state`.

        It ends in `apply_gradients`, so what a subclass adds there, such as a weight average, runs.

        Args:
            loss_fn: Called as `loss_fn(params, *args)`.
            *args: The batch, and then anything else that the loss takes.
            **keywords: As in `sam_optax.step`, such as `has_aux` or `ascent_fraction`. Those that
                a subclass's `apply_gradients` names go to that.

        Returns:
            The next state, and the loss or `(loss, aux)`.
        """
        if OVERWRITE_WITH_GRADIENT in self.params:
            raise ValueError("Flax's FP8 scales are updated by `apply_gradients`, so call that.")
        has_aux = keywords.pop("has_aux", False)
        loss = loss_of(loss_fn, has_aux, keywords.pop("axis_name", None))
        cuts = Cuts(*(keywords.pop(name, None) for name in Cuts._fields))
        check_keywords(loss_fn, args, keywords, "state.take_step(loss_fn, batch)")
        check_arrays_only(self.params)
        is_overridden = type(self).apply_gradients is not TrainState.apply_gradients
        own = take_named(self.apply_gradients, keywords) if is_overridden else {}
        added = dataclasses.fields(self)[len(dataclasses.fields(TrainState)) :]
        grads, gradients, keywords = prepare_update(
            self.tx,
            loss,
            self.params,
            self.opt_state,
            args,
            keywords,
            cuts,
            needs_grads=is_overridden,
            model_state=tuple(getattr(self, field.name) for field in added),
        )
        update = functools.partial(checked_update, self.tx, gradients, **keywords)
        bound = self.replace(tx=optax.GradientTransformationExtraArgs(self.tx.init, update))
        new = bound.apply_gradients(grads=grads, **own).replace(tx=self.tx)
        value, aux, _ = gradients.reply.aux
        return new, (value, aux) if has_aux else value

    def apply_gradients(
        self,
        *,
        grads: Tree,
        grad_fn: Callable[[Tree], Tree] | None = None,
        value_fn: Callable[[Tree], Any] | None = None,
        refresh: Any = None,
        param_axes: AxisName = None,
        ascent_grad_fn: Callable[[Tree], Tree] | None = None,
        **kwargs: Any,
    ) -> Self:
        """Takes one step of `tx`. The five keywords after `grads` go to its `update`, as in `sam`.

        Args:
            grads: The gradient at `self.params`, or `None` to leave it to the method.
            grad_fn: From parameters to the gradient, on the batch, dropout key and
                `batch_stats` that gave `grads`.
            value_fn: From parameters to the scalar loss, in place of `grad_fn`.
            refresh: Whether this step takes the second gradient.
            param_axes: The `shard_map` axes that split the parameters.
            ascent_grad_fn: A cheaper gradient from which to make the perturbation.
            **kwargs: Fields to replace, such as the first pass's `batch_stats`. A keyword that is
                no field goes to `tx.update`, such as the `value` that `reduce_on_plateau` needs.
                One that the optimiser does not use either is an error.

        Returns:
            The next state.

        Warns:
            NoMethodWarning: If given `grad_fn` or `value_fn` while `tx` holds no SAM method.

        Raises:
            SetupError: If the method is not first in its chain, or not the only one.
        """
        names = {field.name for field in dataclasses.fields(self)}
        fields = {name: x for name, x in kwargs.items() if name in names}
        extra_args = {name: x for name, x in kwargs.items() if name not in names}
        unclaimed = extra_args.keys() - named_by(value_fn, extra_args).keys()
        if grad_fn or value_fn:
            _check_overflow_is_seen(self, [getattr(self, name) for name in names])
        if OVERWRITE_WITH_GRADIENT in self.params:
            if grads is None:
                raise ValueError("Flax's FP8 scales are updated from `grads`, so pass those.")
            ascent_grad_fn, _ = _hide_fp8_scales(self.params, ascent_grad_fn, None)
            grad_fn, value_fn = _hide_fp8_scales(self.params, grad_fn, value_fn)
        given = {
            "grad_fn": grad_fn,
            "value_fn": value_fn,
            "refresh": refresh,
            "ascent_grad_fn": ascent_grad_fn,
            "param_axes": param_axes,
        }
        given = {name: x for name, x in given.items() if x is not None} | extra_args

        def update(updates: Tree, state: optax.OptState, params: Tree) -> Any:
            if grad_fn or value_fn:
                warn_unless_method(state)
            for name in unclaimed:
                # An optimiser ignores what it does not know, so a field's new value would be lost.
                if not is_used(
                    [name], self.tx, params if grads is None else updates, state, params, given
                ):
                    raise TypeError(
                        f"`{name}` is no field of this TrainState, and its optimiser does not use"
                        " it. Correct the name, or declare the field in a subclass."
                    )
            if grads is None:  # A baseline that shares the loop has no method to take them.
                updates = None if takes_second_gradients(state) or not grad_fn else grad_fn(params)
            if not method_states(state):
                updates, state = self.tx.update(updates, state, params, **accepted(self.tx, given))
                return held_still(updates, params), state
            gradients = as_gradients(given)
            gradients.reply.sent = updates
            return checked_update(self.tx, gradients, updates, state, params, **given)

        bound = self.replace(tx=optax.GradientTransformation(self.tx.init, update))
        # Flax looks inside the gradients, so it must be given some.
        shown = {} if grads is None else grads
        return super(TrainState, bound).apply_gradients(grads=shown, **{"tx": self.tx, **fields})


def _check_overflow_is_seen(state: TrainState, fields: list[Any]) -> None:
    if (
        any(isinstance(field, DynamicScale) for field in fields)
        and takes_second_gradients(state.opt_state)
        and not optax.tree.get_all_with_path(state.opt_state, "last_finite")
    ):
        raise SetupError(
            "`DynamicScale`'s flag knows only of the first gradient, so an overflow in the second"
            " would reach the weights. Use `optax.chain(method, optax.apply_if_finite(optimizer,"
            " 10))`, and lower the scale unless `optax.tree.get(opt_state, 'last_finite')`."
        )


def _hide_fp8_scales(
    variables: Tree, grad_fn: Callable | None, value_fn: Callable | None
) -> tuple[Callable | None, Callable | None]:
    """Both as functions of `variables["params"]`, which is all that Flax shows the optimiser."""
    return (
        grad_fn and (lambda params: grad_fn({**variables, "params": params})["params"]),
        value_fn and (lambda params: value_fn({**variables, "params": params})),
    )
