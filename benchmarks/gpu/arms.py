"""The steps that are compiled: each of ours, and its formula in plain JAX."""

import dataclasses
from collections.abc import Callable
from functools import partial
from typing import Any

import optax

import sam_optax
from benchmarks.gpu import plain
from benchmarks.gpu.models import Loss, Tree

BASE = "adamw"


@dataclasses.dataclass(frozen=True)
class Step:
    init: Callable[[Tree], Tree]
    # (loss, params, state, batch) -> (params, state)
    apply: Callable[[Loss, Tree, Tree, Tree], tuple[Tree, Tree]]


@dataclasses.dataclass(frozen=True)
class Arm:
    title: str
    ours: Step
    plain: Step | None = None


def our_step(
    tx: Any, loss: Loss, params: Tree, state: Tree, batch: Tree, **keywords: Any
) -> tuple[Tree, Tree]:
    return sam_optax.step(tx, loss, params, state, batch, **keywords)[:2]


def _ours(tx: optax.GradientTransformation, **keywords: Any) -> Step:
    return Step(tx.init, partial(our_step, tx, **keywords))


def _looksam(title: str, **keywords: Any) -> Arm:
    method = sam_optax.looksam(plain.RHO, k=plain.PERIOD, alpha=plain.ALPHA)
    ours = _ours(optax.chain(method, plain.OPTIMIZER), **keywords)
    return Arm(title, ours, Step(plain.init_with_tree, partial(plain.looksam, **keywords)))


ARMS = {
    BASE: Arm("AdamW", Step(plain.init_base, plain.base)),
    "sam": Arm(
        "`sam`",
        _ours(optax.chain(sam_optax.sam(plain.RHO), plain.OPTIMIZER)),
        Step(plain.CONTRIB_SAM.init, plain.contrib_sam),
    ),
    "reuse": _looksam("LookSAM, reusing", refresh=False),
    "refresh": _looksam("LookSAM, refreshing", refresh=True),
    "counter": _looksam("LookSAM, with its counter"),
    "momentum": Arm(
        "`momentum_sam`",
        _ours(sam_optax.momentum_sam(plain.OPTIMIZER, plain.RHO, decay=plain.DECAY)),
        Step(plain.init_with_tree, plain.momentum_sam),
    ),
    "recommended": Arm(
        "The recommended call",
        _ours(optax.chain(sam_optax.sam("held_out"), plain.OPTIMIZER), ascent_fraction="auto"),
        Step(plain.init_steered, plain.steered),
    ),
}
