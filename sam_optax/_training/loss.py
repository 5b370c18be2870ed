"""The loss of a training step, in the form that the plain step and the adapters share."""

import dataclasses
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


@dataclasses.dataclass(frozen=True)
class Loss:
    # From the parameters, the arguments and the last microbatch's changes.
    evaluate: Callable[[Tree, tuple, Any], Outputs]
    axis_name: AxisName = None
    before: Callable[[Any], Any] | None = None  # From some changes to the values that they replace.

    def gradient(self, params: Tree, args: tuple, changes: Any = None) -> tuple[Tree, Outputs]:
        """A view of the gradient, and what the same pass gave."""

        def value(view: Tree) -> tuple[jax.Array, Outputs]:
            outputs = self.evaluate(merge(view, params), args, changes)
            if self.axis_name is not None:
                check_local(outputs.loss, bound_axes(self.axis_name), "The result of `loss_fn`")
            return outputs.loss, outputs

        grads, outputs = jax.grad(value, has_aux=True)(floats(params))
        return conjugate(grads), outputs


def loss_of(loss_fn: Callable[..., Any], has_aux: bool, axis_name: AxisName = None) -> Loss:
    return Loss(
        lambda w, args, _: Outputs(*loss_and_aux(loss_fn(w, *args), has_aux, "loss_fn")), axis_name
    )


def loss_and_aux(output: Any, has_aux: bool, name: str) -> tuple[jax.Array, Any]:
    if (isinstance(output, tuple | list) and len(output) == 2) != has_aux:
        raise TypeError(
            f"`has_aux={has_aux}` does not fit what `{name}` returns: pass `has_aux=True` if, and"
            " only if, it returns (loss, aux)."
        )
    return tuple(output) if has_aux else (output, None)
