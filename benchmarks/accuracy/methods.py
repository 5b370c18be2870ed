"""The training methods that the accuracy tables compare, built from sam_optax's public API."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import optax

import sam_optax
from benchmarks.accuracy import compression_rivals as rivals
from benchmarks.common.data import Examples

Loss = Callable[[Any, Examples], jax.Array]
PRUNING = sam_optax.compression.prune(0.3, up_to=0.9)
ROUNDING = sam_optax.compression.quantize([2, 3, 4])


class Settings(NamedTuple):
    """A run's numbers. They are traced, so that one compilation serves a whole search."""

    learning_rate: jax.Array
    steps: Any
    rho: jax.Array
    k: Any
    frozen: Any = None


@dataclass(frozen=True)
class Method:
    """`wrap` adds the method to a base optimiser. One that is no optimiser has a `gradient`.

    A refresh step, one in k from the fraction `start` of the run onwards, takes
    `extra_gradients` more than a plain step.
    """

    wrap: Callable[[optax.GradientTransformation, Settings], optax.GradientTransformation] = (
        lambda base, settings: optax.chain(base)
    )
    gradient: Callable[[Loss, Any, Examples, Settings], Any] | None = None
    weights: Callable[[Any, Any], Any] = lambda state, params: params
    extra_gradients: int = 1
    start: float = 0.0


def _first(build: Callable[[Settings], optax.GradientTransformation], **fields: Any) -> Method:
    return Method(lambda base, settings: optax.chain(build(settings), base), **fields)


def _looksam(alpha: float | None) -> Method:
    return _first(lambda s: sam_optax.looksam(s.rho, k=s.k, alpha=alpha, frozen=s.frozen))


def _p_norm_sam(p: float) -> Method:
    return _first(lambda s: sam_optax.sam(s.rho, ascent=sam_optax.dual_norm_ascent(p)))


def _second_order_gradient(loss: Loss, params: Any, batch: Examples, settings: Settings) -> Any:
    return sam_optax.value_and_grad(loss, settings.rho, second_order=True)(params, batch)[1]


def _m_sharpness_gradient(
    m: int, loss: Loss, params: Any, batch: Examples, settings: Settings
) -> Any:
    shards = jax.tree.map(lambda x: x.reshape(-1, m, *x.shape[1:]), batch)
    value_and_grad = sam_optax.value_and_grad(loss, settings.rho)
    _, gradients = jax.vmap(lambda shard: value_and_grad(params, shard))(shards)
    return jax.tree.map(lambda gradient: gradient.mean(axis=0), gradients)


def _rounded_gradient(loss: Loss, params: Any, batch: Examples, settings: Settings) -> Any:
    return jax.grad(lambda p: loss(ROUNDING.at(bits=settings.k)(p), batch))(params)


def _cram(compress: sam_optax.compression.Compressor) -> Method:
    return _first(lambda s: sam_optax.cram(compress, s.rho))


def _gradually(prune: Callable[[Settings], Any]) -> Method:
    return Method(
        lambda base, s: optax.chain(base, rivals.gradual_pruning(prune(s), s.steps)),
        extra_gradients=0,
    )


METHODS = {
    "base": Method(extra_gradients=0),
    "sam": _first(lambda s: sam_optax.sam(s.rho, frozen=s.frozen)),
    "periodic-sam": _looksam(alpha=0.0),
    "looksam": _looksam(alpha=None),
    "looksam-0.3": _looksam(alpha=0.3),
    "look-layer-sam": _first(lambda s: sam_optax.look_layer_sam(s.rho, k=s.k, alpha=0.3)),
    "asam": _first(lambda s: sam_optax.asam(s.rho)),
    "gsam": _first(lambda s: sam_optax.gsam(s.rho)),
    "vasso": _first(lambda s: sam_optax.vasso(s.rho)),
    "friendly-sam": _first(lambda s: sam_optax.friendly_sam(s.rho)),
    "late-sam": _first(lambda s: sam_optax.sam(s.rho, start_step=s.steps // 2), start=0.5),
    "sam-on": _first(lambda s: sam_optax.sam(s.rho, mask=sam_optax.normalization_mask)),
    "gradient-norm-penalty": _first(lambda s: sam_optax.gradient_norm_penalty(s.rho)),
    "usam": _first(lambda s: sam_optax.usam(s.rho)),
    "multistep-sam": _first(lambda s: sam_optax.multistep_sam(s.rho, steps=2), extra_gradients=2),
    "momentum-sam": Method(
        lambda base, s: optax.chain(sam_optax.momentum_sam(base, s.rho)),
        weights=lambda state, params: sam_optax.eval_params(state, params),
        extra_gradients=0,
    ),
    "cram-pruning": _cram(PRUNING),
    "cram-light": _cram(sam_optax.compression.prune(0.4, up_to=0.6)),
    "cram-deep": _cram(sam_optax.compression.prune(0.8, up_to=0.96)),
    "cram-rounding": _cram(ROUNDING),
    # For these, `k` is the percentage pruned or the number of bits.
    "gradual-pruning": _gradually(lambda s: rivals.towards(s.k)),
    "gradual-2:4": _gradually(lambda s: rivals.towards_two_of_four),
    "quantisation-aware": Method(gradient=_rounded_gradient, extra_gradients=0),
    # A Hessian-vector product is counted as two gradients.
    "second-order-sam": Method(gradient=_second_order_gradient, extra_gradients=3),
    **{f"sam-p{p}": _p_norm_sam(p) for p in (1.5, 4.0, float("inf"))},
    **{f"sam-m{m}": Method(gradient=functools.partial(_m_sharpness_gradient, m)) for m in (8, 32)},
}
