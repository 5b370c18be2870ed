"""The loss of a training step, in the form that the plain step and the adapters share."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax

from sam_optax._guards.named_axes import bound_axes, check_local
from sam_optax._numerics import Tree
from sam_optax._numerics.arithmetic import conjugate
from sam_optax._numerics.mesh_axes import AxisName
from sam_optax._params.views import floats, merge


class Outputs(NamedTuple):
    loss: jax.Array
    aux: Any = None
    changes: Any = None  # What the pass changed in an NNX model. The next microbatch starts there.


class Loss(NamedTuple):
    # From the parameters, the arguments and the last microbatch's changes. The gradient is a view.
    gradient: Callable[[Tree, tuple, Any], tuple[Tree, Outputs]]
    # From some changes to the values that they replace.
    before: Callable[[Any], Any] | None = None
    # The forward pass alone. It tells which of several arguments hold examples.
    evaluate: Callable[[Tree, tuple, Any], Outputs] | None = None


def differentiated(evaluate: Callable[[Tree, tuple, Any], Outputs], axis_name: AxisName) -> Loss:
    def gradient(params: Tree, args: tuple, changes: Any) -> tuple[Tree, Outputs]:
        def value(view: Tree) -> tuple[jax.Array, Outputs]:
            outputs = evaluate(merge(view, params), args, changes)
            check_local(outputs.loss, bound_axes(axis_name), "The result of `loss_fn`")
            return outputs.loss, outputs

        grads, outputs = jax.grad(value, has_aux=True)(floats(params))
        return conjugate(grads), outputs

    return Loss(gradient, evaluate=evaluate)


def loss_and_aux(output: Any, has_aux: bool, name: str) -> tuple[jax.Array, Any]:
    if (isinstance(output, tuple | list) and len(output) == 2) != has_aux:
        raise TypeError(
            f"`has_aux={has_aux}` does not fit what `{name}` returns: pass `has_aux=True` if, and"
            " only if, it returns (loss, aux)."
        )
    return tuple(output) if has_aux else (output, None)
