"""The options that all methods share. Each is declared, documented and given its default here."""

import dataclasses
import functools
import inspect
import re
import textwrap
import typing
from collections.abc import Callable
from typing import Any, ParamSpec, TypedDict, TypeVar

from sam_optax._numerics.mesh_axes import AxisName
from sam_optax._params.views import Mask
from sam_optax.frame._door import Method

Given = ParamSpec("Given")
Made = TypeVar("Made")


class BasicOptions(TypedDict, total=False):
    """The options of every method.

    Attributes:
        mask: The leaves to perturb, as in `optax.masked`: a tree or prefix tree of bools, or a
            function of the parameters that returns one. By default, all. Every leaf still trains.
        frozen: The leaves that do not train, given like `mask`. The method runs as if they were not
            in the tree, and gives them a zero `u`. Under `jit` their gradients are never computed.
            `step` never moves them. `optax.selective_transform` spares the optimiser's state for
            them, and a loop of your own needs it against weight decay.
        axis_name: The data-parallel axis of `pmap`, `shard_map` or `vmap`. Pass each shard's local
            gradient and `grad_fn`: each makes its own `ε̂` (m-sharpness), and `u` comes back
            averaged. Without it nothing is averaged, and `()` says that this is meant.
        monitor: Whether to measure what `metrics` reports, for a few scalars of state and two more
            passes over the parameters. A steered radius implies it.
    """

    mask: Mask
    frozen: Mask
    axis_name: AxisName
    monitor: bool


class Options(BasicOptions, total=False):
    """The options of every method that takes a second gradient: `BasicOptions`, and these.

    Attributes:
        start_step: Before this step `u = g`, and no second gradient is taken. By default, 0. An
            explicit `refresh=` overrules it.
    """

    start_step: int


DEFAULTS: Options = {
    "start_step": 0,
    "mask": None,
    "axis_name": None,
    "monitor": False,
    "frozen": None,
}


def _entries(names: list[str]) -> str:
    text = "\n".join(inspect.getdoc(options) or "" for options in (Options, BasicOptions))
    return "".join(
        re.findall(rf"^    (?:{'|'.join(names)}): .*\n(?:        .*\n)*", f"{text}\n", re.M)
    )


def takes_options(factory: Callable[Given, Made]) -> Callable[Given, Made]:
    """Spells out a function's `**options: Unpack[Options]` in its signature and its docstring.

    Type checkers read `Unpack` by themselves. `help` and `optax.inject_hyperparams` need this.

    Args:
        factory: A function whose last parameter is `**options`. It gets every option, with the
            defaults filled in. Without an annotation, those are the `Options`.

    Returns:
        The function, with a keyword-only parameter for each option.

    Example:
        >>> import inspect
        >>> from sam_optax import frame
        >>> @frame.takes_options
        ... def my_sam(rho, **options):
        ...     return frame.method(lambda g, g_s, memory, step: (g_s, memory), rho, **options)
        >>> list(inspect.signature(my_sam).parameters)
        ['rho', 'start_step', 'mask', 'axis_name', 'monitor', 'frozen']
    """
    signature = inspect.signature(factory, eval_str=True)
    *own, last = signature.parameters.values()
    types = typing.get_type_hints((*typing.get_args(last.annotation), Options)[0])
    defaults = {name: default for name, default in DEFAULTS.items() if name in types}
    shared = [
        inspect.Parameter(name, last.KEYWORD_ONLY, default=default, annotation=types[name])
        for name, default in defaults.items()
    ]
    signature = signature.replace(parameters=[*own, *shared])

    @functools.wraps(factory)
    def spelled_out(*args: Any, **kwargs: Any) -> Made:
        if unknown := sorted(kwargs.keys() - signature.parameters.keys()):
            raise TypeError(
                f"{factory.__name__}() got an unexpected keyword argument {unknown[0]!r}. It takes"
                f" {', '.join(signature.parameters)}."
            )
        tx: Any = factory(*args, **{**defaults, **kwargs})
        if isinstance(getattr(tx, "update", None), Method):  # For errors and for `check_setup`.
            return tx._replace(update=dataclasses.replace(tx.update, name=factory.__name__))
        return tx

    spelled_out.__signature__ = signature  # type: ignore[attr-defined]
    entries = textwrap.dedent(_entries(list(defaults)))
    spelled_out.__doc__ = re.sub(
        r"^( *)\*\*options: .*\n",
        lambda line: textwrap.indent(entries, line[1]),
        inspect.getdoc(factory) or "",
        flags=re.M,
    )
    return spelled_out
