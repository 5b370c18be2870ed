"""A loss over a data set, one weighted batch at a time, as a function of one vector."""

import contextlib
import dataclasses
import inspect
import math
import operator
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from tqdm.auto import tqdm

from sam_optax._guards import SingleBatchWarning, warn
from sam_optax._guards.inspection import dtypes_in
from sam_optax._numerics.arithmetic import is_float, widen
from sam_optax._params.views import Mask
from sam_optax._training.sharpness_aware import SecondDerivativeError
from sam_optax.analysis._vectors import Space, Vector, add_into, assemble, dots, split_of

LossFn = Callable[..., Any]
BatchWeight = Callable[[Any], Any]
# `run(function, *vectors)` is `value`, `value_and_grad` or a Hessian's product, on one batch.
Run = Callable[..., tuple[jax.Array, Vector]]
# From `v` to `Hv`, which the caller may use up, and `vᵀHv`.
Matvec = Callable[[Vector], tuple[Vector, float]]

_Jitted = type(jax.jit(abs))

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


class Objective:
    """The weighted mean loss of `batches`. No `batches` counts as one batch of no arguments."""

    def __init__(
        self,
        loss_fn: LossFn,
        params: Any,
        batches: Iterable[Any] | None,
        batch_weight: BatchWeight | None,
        frozen: Mask,
    ) -> None:
        if batches is not None:
            _check_batches(batches)
        elif batch_weight is not None:
            raise ValueError("`batch_weight` weighs batches, so it needs `batches=`.")
        else:
            _require_one_argument(loss_fn)
        self.space = Space(params, frozen)
        self.batch_count = operator.length_hint(batches, int(batches is None))  # 0 if not known.
        self._loss_fn, self._batches = loss_fn, batches
        self._weigh = batch_weight or _count_examples
        self._first_loss: float | None = None
        self._programs: dict[Any, _Programs] = {}

    def mean(self, evaluate: Callable[[Run], tuple[Any, Vector]]) -> tuple[Any, Vector]:
        """One pass over the data: the means of the numbers and the vector that each batch gives."""
        total_weight, total = 0.0, np.zeros(())
        mean: Any = None
        for weight, args in self._weighted_batches():
            numbers, vector = evaluate(self._on_batch(jax.device_put(args)))
            total_weight += weight
            share = weight / total_weight
            mean = vector if mean is None else add_into(mean, [(share, vector)], 1 - share)
            # Waiting for the numbers also stops batches from queueing up in device memory.
            total = total + weight * np.asarray(numbers, np.float64)
            del vector
        if total_weight == 0:
            raise ValueError(
                "`batches` is empty: it gave no batch that holds an example. It must give the same"
                " data on every pass. Leave it out if `loss_fn` takes only the parameters."
            )
        return total / total_weight, mean

    @contextlib.contextmanager
    def products(self, name: str, total: int | None, show: bool) -> Iterator[Matvec]:
        """The Hessian at the given parameters. Each product is one pass over the data."""

        def hvp(vector: Vector) -> tuple[Vector, float]:
            loss, product = self.mean(lambda run: run(_hvp, self.space.origin, vector))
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

    def _weighted_batches(self) -> Iterator[tuple[float, tuple[Any, ...]]]:
        if self._batches is None:
            yield 1.0, ()
            return
        for batch in self._batches:
            weight = float(self._weigh(batch))
            if not 0 <= weight < math.inf:
                raise ValueError(f"`batch_weight` must be finite and not negative, got {weight}.")
            if weight > 0:  # The mean loss of no examples is NaN.
                yield weight, (batch,)

    def _on_batch(self, args: tuple[Any, ...]) -> Run:
        leaves, structure = jax.tree.flatten(args)
        signature = (structure, *((jax.typeof(x), x.sharding) for x in leaves))
        if signature not in self._programs:
            self._programs[signature] = _Programs(self._loss_fn, self.space, args)
        return partial(self._programs[signature].run, args)


@dataclasses.dataclass(frozen=True)
class _Loss:
    """The user's loss at a vector. It compares by value, so `jax.jit` knows it in a later call."""

    loss_fn: LossFn
    treedef: Any

    def __call__(self, fixed: list[Any], args: tuple[Any, ...], point: Vector) -> jax.Array:
        params = assemble(self.treedef, point, [widen(x) if is_float(x) else x for x in fixed])
        # Accelerators round matrix products to 16 bits or so by default, which would swamp
        # both a small rise of the loss and Lanczos's tolerance.
        with jax.default_matmul_precision("highest"):
            loss = self.loss_fn(params, *args)
        _require_real_scalar(jax.eval_shape(lambda: loss))
        return loss


def value(loss: LossFn, data: Any, point: Vector) -> tuple[jax.Array, Vector]:
    return loss(*data, point), []


def value_and_grad(loss: LossFn, data: Any, point: Vector) -> tuple[jax.Array, Vector]:
    return jax.value_and_grad(partial(loss, *data))(point)


def _hvp(loss: LossFn, data: Any, point: Vector, vector: Vector) -> tuple[jax.Array, Vector]:
    (result, _), (_, product) = jax.jvp(partial(value_and_grad, loss, data), (point,), (vector,))
    return result, product


def _reverse_hvp(loss: LossFn, data: Any, point: Vector, vector: Vector) -> tuple[Any, Vector]:
    (result, _), pull_back = jax.vjp(partial(value_and_grad, loss, data), point)
    return result, pull_back((jnp.zeros_like(result), vector))[0]


class _Programs:
    """The loss and its derivatives for one batch shape, each compiled when first used.

    A jitted loss is a promise that it does not change, so JAX's cache may serve later calls. What
    any other loss closes over may have changed since the last call, so it is traced afresh.
    """

    def __init__(self, loss_fn: LossFn, space: Space, args: tuple[Any, ...]) -> None:
        self._loss: LossFn = _Loss(loss_fn, space.treedef)
        self._held, self._is_jitted = space.fixed, isinstance(loss_fn, _Jitted)
        if not self._is_jitted:
            traced = jax.make_jaxpr(partial(self._loss, space.fixed))(args, space.origin)

            def replay(held: list[Any], *inputs: Any) -> jax.Array:
                return jax.core.eval_jaxpr(traced.jaxpr, held, *jax.tree.leaves(inputs))[0]

            # Arrays that it closes over become arguments. As constants they would be copied into
            # each program, and folded at compile time.
            self._loss, self._held = replay, list(map(jnp.asarray, traced.consts))
        self._splits = None, jax.tree.map(split_of, space.origin)
        self._is_widened = space.is_widened
        self._compiled: dict[Callable, Callable] = {}

    def run(self, args: tuple[Any, ...], function: Callable, *vectors: Vector) -> Any:
        inputs: tuple = (self._held, args), *vectors
        if function not in self._compiled:
            if function is value_and_grad:
                self._require_own_gradient(*inputs)
                if self._is_widened:
                    jax.eval_shape(self._require_no_narrowing, *inputs)
            try:
                self._compiled[function] = self._compile(function, inputs)
            except TypeError:  # Forward mode is the cheaper, but a `custom_vjp` may forbid it.
                if function is not _hvp:
                    raise
                self._compiled[function] = self._compile(_reverse_hvp, inputs)
        return self._compiled[function](*inputs)

    def _compile(self, function: Callable, inputs: tuple) -> Callable:
        jit = partial(jax.jit, out_shardings=None if function is value else self._splits)
        if self._is_jitted:
            return jit(function, static_argnums=0).lower(self._loss, *inputs).compile()
        # JAX would keep a static argument alive, and with it all that the loss closes over.
        return jit(partial(function, self._loss)).lower(*inputs).compile()

    def _require_no_narrowing(self, data: Any, point: Vector) -> None:
        """The backward pass shows whether the weights, and not just the data, are cast back."""
        loss, pull_back = jax.vjp(partial(self._loss, *data), point)
        if {"bfloat16", "float16"} & dtypes_in(lambda x: pull_back(x), loss):
            raise TypeError(
                "The weights reach `loss_fn` in float32, but it casts them back to 16 bits, in"
                " which a small step from them rounds to nothing. Compute the model in float32"
                " while measuring."
            )

    def _require_own_gradient(self, data: Any, point: Vector) -> None:
        """A loss from `sharpness_aware` shows itself only by refusing a second derivative."""
        try:
            jax.eval_shape(partial(_hvp, self._loss), data, point, point)
        except SecondDerivativeError:
            raise
        except (TypeError, ValueError, NotImplementedError):
            pass  # Another loss may lack one too, and none is needed.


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


def _check_batches(batches: Any) -> None:
    if isinstance(batches, Iterator):
        raise TypeError(
            f"`batches` is a one-shot iterator ({type(batches).__name__}), but a measure may "
            "read the data many times. Pass a list, or an object whose __iter__ starts afresh."
        )
    is_collection = hasattr(batches, "__iter__") or hasattr(batches, "__getitem__")
    if not is_collection or isinstance(batches, Mapping | np.ndarray | jax.Array | str):
        raise TypeError(
            f"`batches` must be a collection of batches, got a {type(batches).__name__}. "
            "For a single batch, pass `batches=[batch]`."
        )
    if _looks_like_one_batch(batches):
        warn(
            SingleBatchWarning,
            "`batches` looks like one batch, such as `(x, y)`, but each of its items is read as"
            " a batch. For a single batch, pass `batches=[(x, y)]`. Several go in a list, and"
            " must be alike.",
        )


def _looks_like_one_batch(batches: Any) -> bool:
    if not isinstance(batches, tuple | list) or len(batches) < 2:
        return False
    first, second = batches[:2]
    if hasattr(first, "shape") and hasattr(second, "shape") and len(batches) == 2:
        is_side_by_side = first.shape[:1] == second.shape[:1] and first.shape != second.shape
        if isinstance(batches, tuple) or is_side_by_side or first.dtype != second.dtype:
            return True
    ranks = [[np.ndim(x) for x in jax.tree.leaves(item)] for item in (first, second)]
    return ranks[0] != ranks[1]


def _count_examples(batch: Any) -> int:
    lengths = {len(leaf) for leaf in jax.tree.leaves(batch) if getattr(leaf, "shape", ())}
    if len(lengths) != 1:
        raise ValueError(
            "Cannot tell how many examples a batch holds: its arrays' first axes have the "
            f"lengths {sorted(lengths)}. Pass `batch_weight=`, a function from a batch to the "
            "number of examples that its loss averages."
        )
    return lengths.pop()
