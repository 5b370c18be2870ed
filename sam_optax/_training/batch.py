"""Which of a loss's arguments hold the examples, and so are cut together."""

import itertools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from sam_optax._numerics import Tree
from sam_optax._params.views import is_variable
from sam_optax._training.evaluation import Loss
from sam_optax._training.subbatch import count_examples

_MOST_CANDIDATES = 4  # Each doubles the number of traces.
_FIX = (
    "Pass all that holds examples as one batch, as in `loss_fn(params, (x, y))`, and bind any other"
    " array of that length with `functools.partial`."
)


class Arguments(NamedTuple):
    """The loss's arguments after the parameters. Those at `places` are the batch."""

    all: tuple
    places: tuple[int, ...] = (0,)

    @property
    def batch(self) -> tuple:
        return tuple(self.all[i] for i in self.places)

    @property
    def others(self) -> tuple:
        return tuple(x for i, x in enumerate(self.all) if i not in self.places)

    def with_batch(self, batch: tuple) -> "Arguments":
        new = dict(zip(self.places, batch, strict=True))
        return self._replace(all=tuple(new.get(i, x) for i, x in enumerate(self.all)))


def find_batch(loss: Loss, w: Tree, args: tuple) -> Arguments:
    """The first argument, and those that the loss needs to be as long as it.

    A length proves nothing: BatchNorm may have as many features as the batch has examples. So the
    loss is traced on a batch of twice the length, with each choice of the arguments that could
    belong to it. Labels that stay short do not fit, nor do statistics that grow.
    """
    examples = count_examples(args[0])

    def has_rows(x: Any) -> bool:
        return not is_variable(x) and getattr(x, "shape", ())[:1] == (examples,)

    def trace(places: tuple[int, ...]) -> None:
        assert loss.evaluate is not None
        short = Arguments(args, places)
        long = jax.tree.map(lambda x: jnp.concatenate([x, x]) if has_rows(x) else x, short.batch)
        loss.evaluate(w, short.with_batch(long).all, None)

    leaves = [jax.tree.leaves(x, is_leaf=is_variable) for x in args]
    candidates = [i for i in range(1, len(args)) if any(map(has_rows, leaves[i]))]
    if not candidates or examples == 1:
        return Arguments(args, (0, *candidates))
    fitting, errors = [], []
    for count in range(len(candidates) + 1) if len(candidates) <= _MOST_CANDIDATES else ():
        for chosen in itertools.combinations(candidates, count):
            try:
                jax.eval_shape(lambda chosen=chosen: trace((0, *chosen)))
                fitting.append(chosen)
            except Exception as error:  # Each library has its own for shapes that do not fit.
                errors.append(error)
    if len(fitting) == 1:
        return Arguments(args, (0, *fitting[0]))
    if errors and not fitting:
        errors[-1].add_note(f"The step was trying which arguments of `loss_fn` to cut. {_FIX}")
        raise errors[-1]
    unclear = [i for i in candidates if len({i in chosen for chosen in fitting}) != 1]
    raise ValueError(
        f"The step cannot tell whether to cut {', '.join(f'`args[{i}]`' for i in unclear)} with the"
        f" batch, `args[0]`: the length, {examples}, may be the same by chance. {_FIX}"
    )
