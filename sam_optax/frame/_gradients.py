"""The gradients of one update, from the functions that the user gives."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import jax

from sam_optax._ascents.perturber import GradFn
from sam_optax._guards import ignored_argument, local_gradient, side_effects
from sam_optax._guards.arguments import check_function
from sam_optax._guards.jaxprs import work
from sam_optax._guards.named_axes import check_local
from sam_optax._numerics import Tree
from sam_optax._numerics.arithmetic import conjugate
from sam_optax._numerics.mesh_axes import Axes, as_local
from sam_optax._numerics.tracing import is_traced
from sam_optax._params.views import floats, merge
from sam_optax.frame._call import Call
from sam_optax.frame._frozen import Frozen
from sam_optax.frame._through import pass_through


class GradWithAux:
    """A `grad_fn` that also keeps the loss or BatchNorm's statistics, for a step with `grads=None`.

    Make one inside the step, pass it to `update` as `grad_fn`, and then read its `aux`. The method
    takes every gradient that it needs from it, and does not use `grads`.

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


class Gradients:
    """This shard's gradients, as checked views. It counts them, and keeps the descent's aux."""

    def __init__(
        self,
        call: Call,
        frozen: Frozen,
        grad_fn: GradFn | None,
        value_fn: Callable | None,
        ascent_grad_fn: GradFn | None,
        extra_args: dict[str, Any],
    ) -> None:
        self._call, self._frozen, self._extra_args = call, frozen, extra_args
        self._ascent_grad_fn: Any = ascent_grad_fn
        self._name = "value_fn" if grad_fn is None else "grad_fn"
        self._given: Any = value_fn if grad_fn is None else grad_fn
        self.has_cheap_ascent = ascent_grad_fn is not None
        if self.has_cheap_ascent:
            check_function("ascent_grad_fn", ascent_grad_fn, "jax.grad(lambda p: loss(p, small))")
        self._whole = self._cheap = 0
        self._aux: Any = None
        self._program: Any = None
        self._is_pure = True

    def first(self) -> Tree:
        """`g`, the whole batch's gradient at `w`."""
        self._whole += 1
        if self._call.local_g is not None:
            return self._call.local_g
        g, self._aux = self._at(self._call.params)
        return g

    def first_for_a_probe(self) -> Tree:
        """The same, uncounted, and safe inside a branch."""
        return self._at(self._call.params)[0] if self._call.local_g is None else self._call.local_g

    def for_ascent(self, params: Tree) -> Tree:
        if self._ascent_grad_fn is None:
            self._whole += 1
            return self._at(params)[0]
        self._cheap += 1
        grads = self._cheap_gradient(as_local(params, self._call.batch_axes))
        return self._call.gradient_view(grads, "The result of `ascent_grad_fn`")

    def second(self, moved: Tree, epsilon: Tree, first: Tree, through: Callable | None) -> Tree:
        """`g_s`, with a warning if the function is not one that SAM can use."""
        self._whole += 1
        is_unchanged = side_effects.watch(self._given)
        if through is None or not jax.tree.leaves(floats(moved)):
            g_s, self._aux = self._at(moved)
        else:
            whole, pull_back = pass_through(through, moved, self._frozen, self._call.batch_axes)
            g_s, aux = self._at(*self._frozen.split(whole))
            g_s, self._aux = pull_back(g_s), aux if self._aux is None else self._aux
        self._is_pure = is_unchanged()
        is_tracing = any(map(is_traced, jax.tree.leaves(moved)))
        same_batch = None if self.has_cheap_ascent else first
        if is_tracing or ignored_argument.looks_ignored(same_batch, g_s):
            self._inspect(moved, epsilon)
        if self._call.may_lack_an_average:
            local_gradient.warn_if_only_second_is_local((first, floats(moved)), g_s, self._name)
        return g_s

    def end_branch(self) -> tuple[Callable[[], float], Any]:
        """How to find what the branch cost, in gradients of the whole batch, and its aux."""
        whole, cheap, aux = self._whole, self._cheap, self._aux
        self._whole, self._cheap, self._aux = 0, 0, None
        return lambda: whole + (cheap and cheap * self._share_of_ascent), aux

    @functools.cached_property
    def _share_of_ascent(self) -> float:
        params = as_local(self._call.params, self._call.batch_axes)
        trace = functools.partial(ignored_argument.trace, params=params, perturbed=floats(params))
        whole = self._program or (self._is_pure and trace(self._gradient))
        part = whole and trace(self._cheap_gradient)
        return work(part.jaxpr) / work(whole.jaxpr) if part and whole else 1.0

    def require_function(self) -> None:
        if not callable(self._given):
            kind = type(self._given).__name__
            got = "neither" if self._given is None else f"a {kind} as `{self._name}`"
            raise (ValueError if self._given is None else TypeError)(
                "SAM takes a second gradient, so `update` needs a function `grad_fn` or `value_fn`,"
                f" but got {got}. Call `tx.update(grads, state, params, grad_fn=jax.grad(lambda p:"
                " loss(p, batch)))`. In Flax, use `sam_optax.linen.TrainState` or"
                " `sam_optax.nnx.step`."
            )

    def _with_aux(self, params: Tree, frozen: Frozen) -> tuple[Tree, Any]:
        """The gradient of the trained leaves, from whichever kind of function was given."""
        self.require_function()
        if self._name == "value_fn":
            keywords = self._call.batch_axes, self._extra_args
            return _differentiate(self._given, frozen, *keywords)(params), None
        whole = frozen.whole(params)
        has_aux = isinstance(self._given, GradWithAux)
        grads, aux = self._given.function(whole) if has_aux else (self._given(whole), None)
        return frozen.gradient(grads, "The result of `grad_fn`"), aux

    def _gradient(self, params: Tree) -> Tree:
        return self._with_aux(params, self._frozen)[0]

    def _cheap_gradient(self, params: Tree) -> Tree:
        grads = self._ascent_grad_fn(self._frozen.whole(params))
        return self._frozen.gradient(grads, "The result of `ascent_grad_fn`")

    def _at(self, params: Tree, frozen: Frozen | None = None) -> tuple[Tree, Any]:
        grads, aux = self._with_aux(as_local(params, self._call.batch_axes), frozen or self._frozen)
        return self._call.gradient_view(grads, f"The result of `{self._name}`"), aux

    def _inspect(self, moved: Tree, epsilon: Tree) -> None:
        call, moved = self._call, as_local(moved, self._call.batch_axes)
        program = ignored_argument.trace(self._gradient, moved, epsilon) if self._is_pure else None
        self._program = program
        if program is None:
            ignored_argument.warn_if_never_read(self._given, self._name)
            return
        ignored_argument.warn_if_ignored(program, call.params, epsilon, self._name)
        if call.may_lack_an_average:
            local_gradient.warn_if_not_averaged(program, call.param_axes, self._name)


def _differentiate(
    value_fn: Callable, frozen: Frozen, batch_axes: Axes, extra_args: dict[str, Any]
) -> GradFn:
    # As in Optax's line searches, `value_fn` gets those of the keywords that it names.
    names = list(inspect.signature(value_fn).parameters)[1:] if extra_args else []
    keywords = {name: extra_args[name] for name in names if name in extra_args}

    def grad_fn(params: Tree) -> Tree:
        def loss(view: Tree) -> jax.Array:
            value = value_fn(frozen.whole(merge(view, params)), **keywords)
            if getattr(value, "shape", None) != ():
                raise ValueError(
                    f"`value_fn` must return the scalar loss alone, but gave {value!r}. If it"
                    " returns (loss, aux), pass `value_fn=lambda p: loss_fn(p)[0]`; a function"
                    " that returns gradients goes in `grad_fn=`."
                )
            check_local(value, batch_axes, "The result of `value_fn`")
            return value

        return conjugate(jax.grad(loss)(floats(params)))

    return grad_fn
