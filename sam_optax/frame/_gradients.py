"""The one form in which a method gets its gradients, and all that calls a function of the user's.

A step makes a `Gradients` from its loss, and passes it down the chain as `grad_fn`. The functions
that a loop of the user's own gives to `update` are turned into one by `as_gradients`.
"""

import dataclasses
import inspect
from collections.abc import Callable
from typing import Any, NamedTuple, NoReturn

import jax

from sam_optax._guards.arguments import as_view, check_function, difference
from sam_optax._guards.inspection import Gradient
from sam_optax._guards.named_axes import bound_axes, check_local
from sam_optax._numerics import Tree
from sam_optax._numerics.arithmetic import cast_like, conjugate, flag_unless
from sam_optax._numerics.mesh_axes import Axes, AxisName, as_local
from sam_optax._params.views import floats, merge, others, select
from sam_optax._state import memory_of, with_memory
from sam_optax.compression._trial import kinds, require_gradient
from sam_optax.frame._step import Step


class Base(NamedTuple):
    """Weights of the model that the optimiser is never given, as those outside NNX's `wrt`."""

    join: Callable[[Tree], Tree]  # From the parameters to all the weights.
    split: Callable[[Tree], tuple[Tree, Tree]]  # From those to the parameters and the base.
    gradient: Callable[[Tree, Tree], tuple[Tree, Any]]  # The batch's, in the first of these two.


@dataclasses.dataclass
class Reply:
    """What a step and its method note for each other, while they are traced."""

    sent: Tree = None  # The gradient that went into the chain.
    method: Any = None  # The `Method`.
    received: Tree = None  # The gradient that reached it.
    returned: Tree = None  # Its updates.
    frozen: Tree = None  # A view of its frozen leaves.
    aux: Any = None


@dataclasses.dataclass(frozen=True, eq=False)
class Gradients:
    """One batch's gradients, and all else that goes from a step to its method."""

    whole: Gradient
    name: str = "loss_fn"  # The user's name for `whole`.
    is_from_own_loop: bool = False  # If so, the functions are the user's, and are checked.
    second: Callable[[Tree, Step], tuple[Tree, Any]] | None = None  # At `w + ε̂`, if not `whole`.
    base: Base | None = None

    cheap: Gradient | None = None  # For the ascent.
    cheap_cost: float | None = None  # As a share of `whole`, if that is known.
    cheap_is_optional: bool = False  # If so, a method that needs the whole `g` climbs along that.

    aux_to: Any = None  # Whose `aux` to set. The method then takes every gradient itself.
    aux_is_from_w: bool = False  # Whether a pass at `w`, if there is one, gives the aux.
    overflowed: Callable[[Any], Any] | None = None  # From an aux, whether a loss scale is to blame.

    refresh: Any = None
    axis_name: AxisName = None
    param_axes: AxisName = None

    is_rehearsal: bool = False  # Whether the method is only to reply, and hand on what it gets.
    reply: Reply = dataclasses.field(default_factory=Reply)

    def __call__(self, params: Tree) -> Tree:
        """To another link of the chain, this is an ordinary `grad_fn`."""
        return self.whole(params)[0]

    def between(
        self, before: Callable[[Tree], Tree], after: Callable[[Tree, str], Tree]
    ) -> "Gradients":
        """Each function with `before` on its parameters, and `after(gradient, what it is)`."""

        def wrapped(function: Any, name: str) -> Any:
            def call(params: Tree, *step: Step) -> tuple[Tree, Any]:
                grads, aux = function(before(params), *step)
                return after(grads, f"The result of `{name}`"), aux

            return function and call

        return dataclasses.replace(
            self,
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


OF_UPDATE = "grad_fn", "ascent_grad_fn", "refresh", "param_axes", "axis_name"
# A chain gives every keyword to every link, so a method can refuse only this library's own.
_MISPLACED = {"rho", "frozen", "start_step", "monitor", "probe"}
_MISPLACED |= {"ascent_fraction", "ascent_args", "microbatches", "microbatch_weight"}
_NO_FUNCTION = (
    "SAM takes a second gradient, so `update` needs a function `grad_fn` or `value_fn`, but got {}."
    " Let `sam_optax.step` take the gradients (in Flax, `sam_optax.linen.TrainState` or"
    " `sam_optax.nnx.step`), or call `tx.update(grads, state, params, grad_fn=jax.grad(lambda p:"
    " loss(p, batch)))`. A wrapper that passes no keywords on goes after the method, as in"
    " `optax.chain(method, optax.lookahead(optimizer, 5, 0.5))`. In a trainer whose step you cannot"
    " change, such as Tunix's or NumPyro's, give it the plain optimiser and the loss"
    " `sam_optax.sharpness_aware(loss_fn)`, or else the optimiser"
    " `sam_optax.momentum_sam(optimizer, rho)`. docs/guides/trainers.md has the recipes."
)


def as_gradients(keywords: dict[str, Any]) -> Gradients:
    """From the keywords of `update`, which `sam` describes."""
    grad_fn, ascent_grad_fn, refresh, param_axes, axis_name = map(keywords.get, OF_UPDATE)
    if isinstance(grad_fn, Gradients):  # A wrapper around the method may decide when it climbs.
        return grad_fn if refresh is None else dataclasses.replace(grad_fn, refresh=refresh)

    value_fn: Any = keywords.get("value_fn")
    reply = Reply()
    name, function = ("value_fn", value_fn) if grad_fn is None else ("grad_fn", grad_fn)
    if function is not None and not callable(function):
        raise TypeError(_NO_FUNCTION.format(f"a {type(function).__name__} as `{name}`"))
    if ascent_grad_fn is not None:
        check_function("ascent_grad_fn", ascent_grad_fn, "jax.grad(lambda p: loss(p, small))")
    for_value_fn = named_by(value_fn, keywords)
    for keyword in keywords.keys() & _MISPLACED - for_value_fn.keys():
        raise TypeError(
            f"`update` does not use `{keyword}`. A method's options are given when it is made, as"
            " in `sam_optax.sam(rho, frozen=...)`, and those that cut the batch to"
            " `sam_optax.step`."
        )

    def loss(view: Tree, params: Tree) -> jax.Array:
        value = value_fn(merge(view, params), **for_value_fn)
        if getattr(value, "shape", None) != ():
            raise ValueError(
                f"`value_fn` must return the scalar loss alone, but gave {value!r}. If it"
                " returns (loss, aux), pass `value_fn=lambda p: loss_fn(p)[0]`; a function"
                " that returns gradients goes in `grad_fn=`."
            )
        check_local(value, bound_axes(reply.method.axis_name), "The result of `value_fn`")
        return value

    def whole(params: Tree) -> tuple[Tree, Any]:
        if grad_fn is None:
            return conjugate(jax.grad(loss)(others(floats(params), reply.frozen), params)), None
        return grad_fn.function(params) if has_aux else (grad_fn(params), None)

    has_aux = isinstance(grad_fn, GradWithAux)
    return Gradients(
        whole=no_function if function is None else whole,
        name=name,
        is_from_own_loop=True,
        cheap=ascent_grad_fn and (lambda params: (ascent_grad_fn(params), None)),
        aux_to=grad_fn if has_aux else None,
        refresh=refresh,
        axis_name=axis_name,
        param_axes=param_axes,
        reply=reply,
    )


def no_function(params: Tree) -> NoReturn:
    raise ValueError(_NO_FUNCTION.format("neither"))


def named_by(value_fn: Any, keywords: dict[str, Any]) -> dict[str, Any]:
    """As in Optax's line searches, `value_fn` gets those of the keywords that it names."""
    rest = keywords.keys() - {*OF_UPDATE, "value_fn"}
    names = list(inspect.signature(value_fn).parameters)[1:] if value_fn and rest else []
    return {name: keywords[name] for name in names if name in rest}


def apply_rule(
    rule: Callable, name: str, keeps_nan: bool, gradients: tuple, state: Any, step: Step
) -> tuple[Tree, Any]:
    """`u` and the state. If a gradient is not finite, `u` shows it and no memory changes."""
    memory, like = memory_of(state), gradients[-1]
    result = rule(*gradients, memory, step)
    if not isinstance(result, tuple) or len(result) != 2:
        raise TypeError(f"`{name}` must return the pair `(u, memory)`, even if there is no memory.")
    u = as_view(result[0], like, f"The `u` of the `rule` given as `{name}`")
    if problem := difference(result[1], memory):
        raise ValueError(f"`{name}` must return a memory shaped like `init`'s, but {problem}.")
    u = u if keeps_nan else flag_unless(step._is_finite, u)
    return u, with_memory(state, step.if_finite(result[1], memory))


def passing_through(
    through: Callable[[Tree, Step], Tree],
    gradients: Gradients,
    trained: Tree,
    batch_axes: Axes,
) -> Gradients:
    """With the second gradient that of the loss at `through(w + ε̂)`.

    `through` gets the whole model, and is differentiated in the leaves that `trained` has.
    """
    base = gradients.base or Base(lambda p: p, lambda p: (p, None), lambda p, _: gradients.whole(p))

    def second(moved: Tree, step: Step) -> tuple[Tree, Any]:
        view = select(moved, floats(trained))

        def apply(view: Tree) -> tuple[Tree, Tree]:
            whole = base.join(merge(view, moved))
            result = through(jax.tree.map(lambda w: w, whole), step)  # It may change its argument.
            _check_same_kind(result, whole)
            result, rest = base.split(result)
            require_gradient(select(result, view), view)
            return as_local(select(result, view), batch_axes), (floats(result), rest)

        changed, pullback, (everything, rest) = jax.vjp(apply, view, has_aux=True)
        grads, aux = base.gradient(merge(changed, merge(everything, moved)), rest)
        grads = as_view(grads, view, f"The result of `{gradients.name}`")
        return conjugate(pullback(conjugate(cast_like(grads, changed)))[0]), aux

    if not jax.tree.leaves(floats(trained)):
        return gradients
    # The second pass is of another model, so its loss and statistics are not the ones to keep.
    return dataclasses.replace(gradients, second=second, aux_is_from_w=True)


def _check_same_kind(result: Tree, params: Tree) -> None:
    got, expected = kinds(result), kinds(params)
    structures = {jax.tree.structure(tree) for tree in (result, params)}
    if got != expected:
        path = next(path for path in expected | got if got.get(path) != expected.get(path))
        has, had = (each.get(path, "nothing") for each in (got, expected))
        problem = f"at {path} it gave {has} for {had}"
    elif len(structures) > 1:
        problem = f"its containers differ from those of this {type(params).__name__}"
    else:
        return
    raise ValueError(
        "`compress`, or any `through`, must return parameters of the same structure, shapes and"
        f" dtypes, but {problem}. Build the result with `jax.tree.map`, with zeros for pruned"
        " weights and `.astype(w.dtype)` on rounded ones."
    )
