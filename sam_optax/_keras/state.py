"""A method's state as Keras variables, made for the weights that a model trains at the time."""

from collections.abc import Callable
from typing import Any

import jax
import keras
import optax

from sam_optax._guards import SAMWarning, warn
from sam_optax._keras.layers import keys, named


class _Arrays(keras.layers.Layer):
    """The leaves of the state. Files of weights know this layer by the name of its class."""

    def __init__(self, model: keras.Model, init: Callable[[Any], optax.OptState]) -> None:
        super().__init__(name="sam")
        # A function, or Keras would take the model for a part of this layer.
        self._model, self._init = lambda: model, init
        self._made_for: tuple[str, ...] = ()
        self.leaves: list[keras.Variable] = []
        self.built = True

    def prepare(self) -> None:
        """Starts the state afresh, unless it was made for the weights that are trainable now."""
        variables = self._model().trainable_variables
        names = keys(self._model(), variables)
        if not variables or tuple(names) == self._made_for:
            return
        if any(variable.overwrite_with_gradient for variable in variables):
            raise ValueError(
                "`model` trains in float8, whose scales would be perturbed as if they were weights."
                " Train it in mixed precision instead."
            )
        with jax.ensure_compile_time_eval():  # Keras builds a model inside a trace.
            state = self._init(named(names, [variable.value for variable in variables]))
            self.leaves.clear()
            for number, x in enumerate(jax.tree.leaves(state)):
                leaf = self.add_weight(
                    shape=x.shape,
                    initializer=lambda shape, dtype, x=x: x.copy(),  # Keras donates each one.
                    dtype=x.dtype.name,
                    trainable=False,
                    autocast=False,
                    name=f"state_{number}",
                )
                self.leaves.append(leaf)
        self._made_for, self._structure = tuple(names), jax.tree.structure(state)

    def read(self) -> optax.OptState:
        return jax.tree.unflatten(self._structure, [leaf.value for leaf in self.leaves])

    def write(self, state: optax.OptState) -> None:
        for leaf, x in zip(self.leaves, jax.tree.leaves(state), strict=True):
            leaf.assign(x)

    def restore(self, saved: list) -> None:
        """Like Keras's optimisers, it lets the weights load even if its own state does not fit."""
        if not saved:  # The model was saved without a method.
            return
        self.prepare()
        if [x.shape for x in saved] != [leaf.shape for leaf in self.leaves]:
            warn(
                SAMWarning,
                "The saved state of the SAM method is skipped, as it is of another method or of"
                " other trainable weights. To resume, set both up as they were before you load.",
            )
            return
        self.write(saved)

    def load_own_variables(self, store: Any) -> None:
        self.restore([store[str(number)] for number in range(len(store.keys()))])
