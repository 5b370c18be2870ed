"""The ways in which `update` may be given its gradients, brought into one form."""

import inspect
from collections.abc import Callable
from typing import Any, NamedTuple

import jax

from sam_optax._guards.arguments import check_function, check_update_keywords
from sam_optax._guards.named_axes import check_local
from sam_optax._numerics import Tree
from sam_optax._numerics.arithmetic import conjugate
from sam_optax._numerics.mesh_axes import Axes
from sam_optax._params.views import floats, merge, select


class Base(NamedTuple):
    """Weights of the model that the optimiser is never given, as those outside NNX's `wrt`."""

    join: Callable[[Tree], Tree]  # From the parameters to all the weights.
    split: Callable[[Tree], tuple[Tree, Tree]]  # From those to the parameters and the base.
    gradient: Callable[[Tree, Tree], tuple[Tree, Any]]  # The batch's, in the first of these two.


class GradientFunctions(NamedTuple):
    """From parameters to `(gradient, aux)`, on one batch."""

    whole: Callable[[Tree], tuple[Tree, Any]]
    second: Callable[..., tuple[Tree, Any]]  # `whole`, but for `through`. It also gets the `Step`.
    cheap: Callable[[Tree], tuple[Tree, Any]] | None
    name: str  # The user's name for `whole`.
    aux_is_from_w: bool = False  # Whether a pass at `w`, if there is one, gives the aux.
    base: Base | None = None

    def between(
        self, before: Callable[[Tree], Tree], after: Callable[[Tree, str], Tree]
    ) -> "GradientFunctions":
        """Each function with `before` on its parameters, and `after(gradient, what it is)`."""

        def wrapped(function: Any, name: str) -> Any:
            def call(params: Tree, *step: Any) -> tuple[Tree, Any]:
                grads, aux = function(before(params), *step)
                return after(grads, f"The result of `{name}`"), aux

            return function and call

        return self._replace(
            whole=wrapped(self.whole, self.name),
            second=wrapped(self.second, self.name),
            cheap=wrapped(self.cheap, "ascent_grad_fn"),
        )


class GradWithAux:
    """A `grad_fn` that also keeps the loss or BatchNorm's statistics, for a step with `grads=None`.

    It is for loops that `step` does not fit. Make one inside the step, pass it to `update` as
    `grad_fn`, and then read its `aux`. The method takes every gradient that it needs from it, and
    does not use `grads`.

    Args:
        function: From parameters to `(grads, aux)`, as `jax.grad(loss, has_aux=True)` is.

    Attributes:
        aux: From the whole batch's pass at `w + ε̂`, or at `w` on a step with no second gradient.
            For `cram` it is always from `w`, since the other pass is of the compressed model.

    Example:
        >>> import jax, jax.numpy as jnp, sam_optax
        >>> tx, w = sam_optax.sam(rho=0.5), jnp.array(1.0)
        >>> grad_fn = sam_optax.GradWithAux(jax.grad(lambda w: (w**2, w**2), has_aux=True))
        >>> u, state = tx.update(None, tx.init(w), w, grad_fn=grad_fn)
        >>> float(u), float(grad_fn.aux)  # the slope and the loss at 1.5
        (3.0, 2.25)
    """

    aux: Any

    def __init__(self, function: Callable[[Tree], tuple[Tree, Any]]) -> None:
        check_function("function", function, "jax.grad(loss, has_aux=True)")
        self.function = function

    def __call__(self, params: Tree) -> Tree:
        grads, self.aux = self.function(params)
        return grads


class StepGradient(GradWithAux):
    """The `grad_fn` that `step` gives. Unless the ascent is cheap, it gives `grads` too."""

    aux_is_from_w = True
    ascent_share: float | None = None  # Of the batch, if the ascent is cheap.
    only_to_save = False  # Whether a method that takes the whole `g` anyway is to climb along that.
    base: Base | None = None


def require_function(grad_fn: Any, value_fn: Any) -> None:
    name, given = ("value_fn", value_fn) if grad_fn is None else ("grad_fn", grad_fn)
    if not callable(given):
        got = "neither" if given is None else f"a {type(given).__name__} as `{name}`"
        raise (ValueError if given is None else TypeError)(
            "SAM takes a second gradient, so `update` needs a function `grad_fn` or `value_fn`, but"
            f" got {got}. Let `sam_optax.step` take the gradients (in Flax,"
            " `sam_optax.linen.TrainState` or `sam_optax.nnx.step`), or call `tx.update(grads,"
            " state, params, grad_fn=jax.grad(lambda p: loss(p, batch)))`. In a trainer whose step"
            " you cannot change, such as Tunix's or NumPyro's, give it the plain optimiser and the"
            " loss `sam_optax.sharpness_aware(loss_fn)`, or else the optimiser"
            " `sam_optax.momentum_sam(optimizer, rho)`. docs/guides/trainers.md has the recipes."
        )


def read_functions(
    grad_fn: Any,
    value_fn: Any,
    ascent_grad_fn: Any,
    trained: Tree,
    batch_axes: Axes,
    extra_args: dict[str, Any],
) -> tuple[GradientFunctions, GradWithAux | None]:
    """The functions, and who wants the aux if the method is to take every gradient itself."""
    holder, name = grad_fn if isinstance(grad_fn, GradWithAux) else None, "grad_fn"
    keywords = named_by(value_fn, extra_args)
    check_update_keywords({k: x for k, x in extra_args.items() if k not in keywords})
    if grad_fn is None and value_fn is not None:
        grad_fn, name = _differentiated(value_fn, trained, batch_axes, keywords), "value_fn"
    if ascent_grad_fn is not None:
        check_function("ascent_grad_fn", ascent_grad_fn, "jax.grad(lambda p: loss(p, small))")
    whole = holder.function if holder else lambda params: (grad_fn(params), None)
    cheap = ascent_grad_fn and (lambda params: (ascent_grad_fn(params), None))
    functions = GradientFunctions(whole, lambda params, _: whole(params), cheap, name)
    if not isinstance(holder, StepGradient):
        return functions, holder
    from_w = holder.aux_is_from_w or not cheap
    functions = functions._replace(name="loss_fn", aux_is_from_w=from_w, base=holder.base)
    return functions, holder if cheap else None


def named_by(value_fn: Callable | None, keywords: dict[str, Any]) -> dict[str, Any]:
    """As in Optax's line searches, `value_fn` gets those of the keywords that it names."""
    names = list(inspect.signature(value_fn).parameters)[1:] if value_fn and keywords else []
    return {name: keywords[name] for name in names if name in keywords}


def _differentiated(
    value_fn: Callable, trained: Tree, batch_axes: Axes, keywords: dict[str, Any]
) -> Callable[[Tree], Tree]:
    """The gradient in the leaves that `trained` has."""

    def loss(view: Tree, params: Tree) -> jax.Array:
        value = value_fn(merge(view, params), **keywords)
        if getattr(value, "shape", None) != ():
            raise ValueError(
                f"`value_fn` must return the scalar loss alone, but gave {value!r}. If it"
                " returns (loss, aux), pass `value_fn=lambda p: loss_fn(p)[0]`; a function"
                " that returns gradients goes in `grad_fn=`."
            )
        check_local(value, batch_axes, "The result of `value_fn`")
        return value

    return lambda params: conjugate(jax.grad(loss)(select(params, floats(trained)), params))
