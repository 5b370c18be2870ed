"""A loss over a data set, as a function of one vector, with its derivatives."""

import contextlib
import inspect
import math
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from tqdm.auto import tqdm

from sam_optax._guards.jaxprs import equations
from sam_optax._params.masks import Mask
from sam_optax._training.sharpness_aware import SecondDerivativeError
from sam_optax.analysis._batches import Batches, BatchWeight
from sam_optax.analysis._compiling import compiled
from sam_optax.analysis._lanczos import Matvec
from sam_optax.analysis._space import Space
from sam_optax.analysis._vectors import Vector, add_into, dots, split_of

LossFn = Callable[..., Any]

# Seconds before a bar appears, so that quick calls stay silent.
PROGRESS_DELAY = 1.0


def progress_bar(name: str, total: int | None, unit: str, show: bool) -> tqdm:
    return tqdm(
        desc=name, total=total, unit=f" {unit}", disable=not show, delay=PROGRESS_DELAY, leave=False
    )


def require_finite(loss: Any, where: str = "at the given parameters") -> float:
    if not math.isfinite(loss := float(loss)):
        raise ValueError(
            f"The loss is not finite ({loss}) {where}. Look for NaN or inf in the parameters and "
            "the data, and for overflow or log(0) in `loss_fn`."
        )
    return loss


def _require_real_scalar(output: Any) -> None:
    if not isinstance(output, jax.ShapeDtypeStruct):
        raise TypeError(
            f"`loss_fn` must return a scalar, got a {type(output).__name__}. Return the loss "
            "alone, without auxiliary outputs."
        )
    if output.shape != () or not jnp.issubdtype(output.dtype, jnp.floating):
        raise TypeError(
            f"`loss_fn` must return a real floating-point scalar, got {output.dtype} of shape "
            f"{output.shape}. Return the mean loss of the batch."
        )
    if output.dtype.itemsize < 4:
        raise TypeError(
            f"`loss_fn` returns {output.dtype}, in which a small rise of the loss rounds to "
            "nothing. Compute the model and the loss in float32 while measuring."
        )


def _require_one_argument(loss_fn: LossFn) -> None:
    try:
        inspect.signature(loss_fn, follow_wrapped=False).bind(None)
    except TypeError as error:
        raise TypeError(
            f"With no `batches`, `loss_fn` must take the parameters alone ({error}). For "
            "`loss_fn(params, batch)`, pass `batches=[batch]`."
        ) from None


class _Programs:
    """The loss and its derivatives for one batch shape, each compiled when first used."""

    def __init__(self, loss: LossFn, space: Space, args: tuple[Any, ...]) -> None:
        origin = space.origin
        # Accelerators round matrix products to 16 bits or so by default, which would swamp
        # both a small rise of the loss and Lanczos's tolerance.
        with jax.default_matmul_precision("highest"):
            traced, output = jax.make_jaxpr(loss, return_shape=True)(origin, *args)
        _require_real_scalar(output)
        self._program, self._is_widened = traced.jaxpr, space.is_widened
        # Arrays that `loss_fn` closes over become arguments. As constants they would be copied
        # into each program, and folded at compile time.
        self._captured = [jnp.asarray(constant) for constant in traced.consts]
        self._with_vector = None, list(map(split_of, origin))
        self._compiled: dict[str, Callable] = {}

    def run(self, name: str, args: tuple[Any, ...], *vectors: Vector) -> Any:
        """The function of that name below, on one batch."""
        inputs: tuple = (self._captured, jax.tree.leaves(args)), *vectors
        if name not in self._compiled:
            function, splits = getattr(self, name), None if name == "value" else self._with_vector
            if name == "value_and_grad":  # Only `sharpness` asks for it.
                self._require_own_gradient(*inputs)
                if self._is_widened:
                    jax.eval_shape(self._require_no_narrowing, *inputs)
            try:
                self._compiled[name] = compiled(function, inputs, splits)
            except TypeError:  # Forward mode is the cheaper, but a `custom_vjp` may forbid it.
                if name != "hvp":
                    raise
                self._compiled[name] = compiled(self.reverse_hvp, inputs, splits)
        return self._compiled[name](*inputs)

    def _require_own_gradient(self, data: Any, point: Vector) -> None:
        """A loss from `sharpness_aware` shows itself only by refusing a second derivative."""
        try:
            jax.eval_shape(self.hvp, data, point, point)
        except SecondDerivativeError:
            raise
        except (TypeError, ValueError, NotImplementedError):
            pass  # Another loss may lack one too, and none is needed.

    def _require_no_narrowing(self, data: Any, point: Vector) -> None:
        """The backward pass shows whether the weights, and not just the data, are cast back."""
        loss, pull_back = jax.vjp(partial(self.value, data), point)
        for equation, _ in equations(jax.make_jaxpr(lambda x: pull_back(x))(loss).jaxpr):
            for dtype in (getattr(x.aval, "dtype", None) for x in equation.outvars):
                if dtype in (jnp.bfloat16, jnp.float16):
                    raise TypeError(
                        f"The weights reach `loss_fn` in float32, but it computes in {dtype}, in"
                        " which a small step from them rounds to nothing. Compute the model in"
                        " float32 while measuring."
                    )

    def value(self, data: Any, point: Vector) -> jax.Array:
        captured, args = data
        return jax.core.eval_jaxpr(self._program, captured, *point, *args)[0]

    def value_and_grad(self, data: Any, point: Vector) -> tuple[jax.Array, Vector]:
        return jax.value_and_grad(partial(self.value, data))(point)

    def hvp(self, data: Any, point: Vector, vector: Vector) -> tuple[jax.Array, Vector]:
        (result, _), (_, product) = jax.jvp(partial(self.value_and_grad, data), (point,), (vector,))
        return result, product

    def reverse_hvp(self, data: Any, point: Vector, vector: Vector) -> tuple[jax.Array, Vector]:
        (result, _), pull_back = jax.vjp(partial(self.value_and_grad, data), point)
        return result, pull_back((jnp.zeros_like(result), vector))[0]


class BatchLoss(NamedTuple):
    """One batch's weight, and its loss as functions of the parameter vector."""

    weight: float
    value: Callable[[Vector], jax.Array]
    value_and_grad: Callable[[Vector], tuple[jax.Array, Vector]]
    hvp: Callable[[Vector, Vector], tuple[jax.Array, Vector]]


class Objective:
    """The weighted mean loss of `batches`. Iterating gives each batch's own loss."""

    def __init__(
        self,
        loss_fn: LossFn,
        params: Any,
        batches: Iterable[Any] | None,
        batch_weight: BatchWeight | None,
        frozen: Mask,
    ) -> None:
        self.batches = Batches(batches, batch_weight)
        if batches is None:
            _require_one_argument(loss_fn)
        self.space = Space(params, frozen)
        self._loss_fn = loss_fn
        self._first_loss: float | None = None
        self._programs: dict[Any, _Programs] = {}

    def __iter__(self) -> Iterator[BatchLoss]:
        for weight, args in self.batches:
            args = jax.device_put(args)
            programs = self._programs_for(args)
            yield BatchLoss(
                weight, *(partial(programs.run, x, args) for x in BatchLoss._fields[1:])
            )

    def value_and_grad(self, point: Vector) -> tuple[float, Vector]:
        return self._mean(lambda batch: batch.value_and_grad(point))

    @contextlib.contextmanager
    def products(self, name: str, total: int | None, show: bool) -> Iterator[Matvec]:
        """The Hessian at the given parameters. Each product is one pass over the data."""

        def hvp(vector: Vector) -> tuple[Vector, float]:
            loss, product = self._mean(lambda batch: batch.hvp(self.space.origin, vector))
            self.check_same_loss(require_finite(loss))
            if not math.isfinite(curvature := dots(product, [vector])[0]):
                raise ValueError(
                    "The loss is finite but its Hessian is not. Look in `loss_fn` for a square "
                    "root or norm at zero, and for overflow."
                )
            bar.update()
            return product, curvature

        with progress_bar(name, total, "products", show) as bar:
            yield hvp

    def check_same_loss(self, loss: float) -> None:
        """Refuses data that change between passes, given each pass's loss at the parameters."""
        if self._first_loss is None:
            self._first_loss = loss
        elif not math.isclose(loss, self._first_loss, rel_tol=1e-4, abs_tol=1e-6):
            raise ValueError(
                f"The loss was {self._first_loss:.6g} on one pass over `batches` and {loss:.6g} on "
                "another. They must give the same data every time: no augmentation, no dropped "
                "remainder, and no shuffling if the model uses batch statistics."
            )

    def _programs_for(self, args: tuple[Any, ...]) -> _Programs:
        leaves, structure = jax.tree.flatten(args)
        signature = (structure, *((jax.typeof(x), x.sharding) for x in leaves))
        if signature not in self._programs:
            space, loss_fn = self.space, self._loss_fn
            self._programs[signature] = _Programs(
                lambda point, *args: loss_fn(space.point(point), *args), space, args
            )
        return self._programs[signature]

    def _mean(
        self, evaluate: Callable[[BatchLoss], tuple[jax.Array, Vector]]
    ) -> tuple[float, Vector]:
        total_weight = total_loss = 0.0
        mean: Any = None
        for batch in self:
            loss, vector = evaluate(batch)
            total_weight += batch.weight
            share = batch.weight / total_weight
            mean = vector if mean is None else add_into(mean, [(share, vector)], 1 - share)
            # Waiting for the loss also stops batches from queueing up in device memory.
            total_loss += batch.weight * float(loss)
            del vector
        return total_loss / total_weight, mean
