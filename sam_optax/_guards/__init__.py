"""Errors and warnings, whose classes are here. The compiled step pays for none of them."""

import inspect
import itertools
import traceback
import warnings

LIBRARIES = ("sam_optax", "jax", "optax", "flax", "contextlib")


class SetupError(ValueError):
    """The optimiser or the loss is set up so that it cannot be SAM. The message names the fix.

    Example:
        >>> import jax.numpy as jnp, optax, sam_optax
        >>> try:
        ...     sam_optax.check_setup(optax.sgd(0.1), jnp.ones(3), jnp.sum)
        ... except sam_optax.SetupError as error:
        ...     print(str(error).split(".")[0])
        There is no SAM method in the chain
    """


class SAMWarning(UserWarning):
    """The base of this library's warnings. A program that follows the guides sees none.

    Example:
        >>> import warnings, sam_optax
        >>> with warnings.catch_warnings():
        ...     warnings.simplefilter("error", sam_optax.SAMWarning)
        ...     tx = sam_optax.sam(rho=0.05)
    """


class NoMethodWarning(SAMWarning):
    """The optimiser given to a Flax adapter holds no SAM method."""


class SetupWarning(SAMWarning):
    """A cheap ascent has one example, or far more than the share that was asked for."""


class PrecisionWarning(SAMWarning):
    """The weights or the loss have too few digits for a measure."""


class SingleBatchWarning(SAMWarning):
    """What a measure was given as `batches` looks like the parts of one batch."""


def warn(category: type[Warning], message: str) -> None:
    """Warns at the user's own line, however many transformations lie in between."""
    modules = (
        frame.f_globals.get("__name__", "")
        for frame, _ in traceback.walk_stack(inspect.currentframe())
    )
    inside = itertools.takewhile(lambda name: name.partition(".")[0] in LIBRARIES, modules)
    warnings.warn(message, category, stacklevel=1 + len(list(inside)))
