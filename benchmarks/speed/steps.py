"""Compiled training steps to time against each other, with their memory and compile time."""

import dataclasses
import functools
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal

import jax
import jax.numpy as jnp
import optax

import sam_optax
from benchmarks.common import timing
from benchmarks.common.models import divisible_by_four
from sam_optax import compression

Tree = Any
Loss = Callable[[Tree, Tree], jax.Array]
# (carry, batch, refresh) -> carry
Step = Callable[[Tree, Tree, bool | None], Tree]

RHO = 0.05
PERIOD = 5
STATIC_REFRESH = [step == 0 for step in range(PERIOD)]


def base_optimizer() -> optax.GradientTransformation:
    # So small a rate that no arm fits its one batch, which would make gradients subnormal and slow.
    return optax.sgd(1e-5, momentum=0.9)


def nbytes(tree: Tree) -> int:
    return sum(x.nbytes for x in jax.tree.leaves(tree))


class Arm:
    """A compiled step with donated buffers. Calling it runs one period of `steps` steps.

    Attributes:
        compile_seconds: Tracing and compiling all of its programs.
        carried_bytes: The parameters and state kept between steps.
        temporary_bytes: The most scratch memory that XLA plans for any of its programs.
        peak_bytes: The same, with that program's arguments and results.
    """

    def __init__(
        self,
        step: Step,
        carry: Tree,
        batch: Tree,
        refreshes: Sequence[bool | None] = (),
        steps: int = PERIOD,
    ) -> None:
        self.steps = steps
        refreshes = refreshes or [None] * PERIOD
        self.carry, self.batch = jax.tree.map(jnp.copy, carry), batch
        jitted = jax.jit(step, static_argnums=2, donate_argnums=0)
        start = time.perf_counter()
        programs = {r: jitted.lower(self.carry, batch, r).compile() for r in set(refreshes)}
        self.compile_seconds = time.perf_counter() - start
        self.programs = [programs[refresh] for refresh in refreshes]
        plans: list[Any] = [program.memory_analysis() for program in programs.values()]
        self.carried_bytes = nbytes(carry)
        self.temporary_bytes = max(plan.temp_size_in_bytes for plan in plans)
        self.peak_bytes = max(
            plan.temp_size_in_bytes
            + plan.argument_size_in_bytes
            + plan.output_size_in_bytes
            - plan.alias_size_in_bytes
            for plan in plans
        )

    def __call__(self) -> Tree:
        for program in self.programs:
            self.carry = program(self.carry, self.batch)
        return self.carry


@dataclasses.dataclass(frozen=True)
class Recipe:
    """An optimiser, and how its training step is taken.

    Attributes:
        refreshes: The `refresh` of each call in one period.
        steps: How many steps those calls make.
        by_hand: Whether to call `tx.update`, as Optax's SAM needs, and not `sam_optax.step`.
    """

    tx: optax.GradientTransformation
    refreshes: Sequence[bool | None] = ()
    steps: int = PERIOD
    ascent_fraction: Literal["auto"] | None = None
    microbatches: int | None = None
    by_hand: bool = False

    def step(self, loss: Loss, carry: Tree, batch: Tree, refresh: bool | None) -> Tree:
        """From the parameters and the state to the next ones."""
        if self.by_hand:
            return self._step_by_hand(loss, carry, batch, refresh)
        params, state = carry
        return sam_optax.step(self.tx, loss, params, state, batch, **self.keywords(refresh))[:2]

    def keywords(self, refresh: bool | None) -> dict[str, Any]:
        """Those of `sam_optax.step`."""
        cuts = {"ascent_fraction": self.ascent_fraction, "microbatches": self.microbatches}
        return cuts | self._switch(refresh)

    def compile(self, loss: Loss, params: Tree, batch: Tree) -> Arm:
        carry = params, self.tx.init(params)
        return Arm(functools.partial(self.step, loss), carry, batch, self.refreshes, self.steps)

    def _switch(self, refresh: bool | None) -> dict[str, Any]:
        return {} if refresh is None else {"refresh": refresh}

    def _step_by_hand(self, loss: Loss, carry: Tree, batch: Tree, refresh: bool | None) -> Tree:
        (params, state), keywords = carry, self._switch(refresh)
        # `optax.contrib.sam` passes its `grad_fn` an index too.
        grad_fn = jax.grad(lambda p, *_: loss(p, batch))
        updates, state = self.tx.update(grad_fn(params), state, params, grad_fn=grad_fn, **keywords)
        return optax.apply_updates(params, updates), state


def chained(method: optax.GradientTransformation, refreshes: Sequence[bool] = ()) -> Recipe:
    return Recipe(optax.chain(method, base_optimizer()), refreshes)


def core_recipes() -> dict[str, Recipe]:
    """The base optimiser, Optax's SAM in both modes, and SAM, LookSAM and Momentum-SAM."""
    adversary = optax.chain(optax.contrib.normalize(), optax.sgd(RHO))
    contrib = functools.partial(optax.contrib.sam, base_optimizer(), adversary)
    looksam = functools.partial(sam_optax.looksam, RHO, k=PERIOD)
    return {
        "base": chained(optax.identity()),
        # Two calls make one step in this mode.
        "contrib, default": Recipe(contrib(), [None] * 2 * PERIOD, by_hand=True),
        "contrib, opaque": Recipe(contrib(opaque_mode=True), by_hand=True),
        "sam": chained(sam_optax.sam(RHO)),
        "looksam, counter": chained(looksam()),
        "looksam, static": chained(looksam(), STATIC_REFRESH),
        "looksam, static, bfloat16": chained(looksam(g_v_dtype="bfloat16"), STATIC_REFRESH),
        "momentum_sam": Recipe(sam_optax.momentum_sam(base_optimizer(), RHO)),
    }


def family_recipes() -> dict[str, Recipe]:
    """The other methods, and SAM and LookSAM before their `start_step`."""
    never = 10**9
    return {
        "asam": chained(sam_optax.asam(RHO)),
        "gsam": chained(sam_optax.gsam(RHO)),
        "vasso": chained(sam_optax.vasso(RHO)),
        "friendly_sam": chained(sam_optax.friendly_sam(RHO)),
        "gradient_norm_penalty": chained(sam_optax.gradient_norm_penalty(RHO)),
        "usam": chained(sam_optax.usam(RHO)),
        "sam, SAM-ON": chained(sam_optax.sam(RHO, mask=sam_optax.normalization_mask)),
        "multistep_sam, 2 steps": chained(sam_optax.multistep_sam(RHO, steps=2)),
        "sam, before start_step": chained(sam_optax.sam(RHO, start_step=never)),
        "looksam, before start_step": chained(sam_optax.looksam(RHO, start_step=never)),
    }


def cram_recipes() -> dict[str, Recipe]:
    """CrAM with each compressor, beside SAM."""
    compressors = {
        "prune": compression.prune(0.3, up_to=0.9),
        "prune by layer": compression.prune(0.3, up_to=0.9, by_layer=True),
        "2:4": compression.prune_n_m(mask=divisible_by_four),
        "4 bits": compression.quantize(4),
    }
    crams = {name: chained(sam_optax.cram(each, RHO)) for name, each in compressors.items()}
    return {"sam": core_recipes()["sam"]} | {f"cram, {name}": x for name, x in crams.items()}


def classification(model: Any, batch_size: int, side: int = 28) -> tuple[Loss, Tree, Tree]:
    """A Linen model's cross-entropy, its parameters, and one synthetic batch of grey images."""
    image_key, label_key, init_key = jax.random.split(jax.random.key(0), 3)
    images = jax.random.normal(image_key, (batch_size, side, side, 1))
    labels = jax.random.randint(label_key, (batch_size,), 0, 10)

    def loss(params: Tree, batch: Tree) -> jax.Array:
        logits = model.apply({"params": params}, batch[0])
        return optax.softmax_cross_entropy_with_integer_labels(logits, batch[1]).mean()

    return loss, jax.jit(model.init)(init_key, images)["params"], (images, labels)


def measure(arms: Mapping[str, Arm], rounds: int) -> dict[str, Any]:
    seconds = timing.interleave(arms, rounds, warm_up=rounds > 0)
    return {
        "device": timing.device_description(),
        "arms": {
            name: {
                "step_seconds": [float(f"{s / arm.steps:.4g}") for s in seconds[name]],
                "compile_seconds": round(arm.compile_seconds, 2),
                "batch_bytes": nbytes(arm.batch),
                "carried_bytes": arm.carried_bytes,
                "temporary_bytes": arm.temporary_bytes,
                "peak_bytes": arm.peak_bytes,
            }
            for name, arm in arms.items()
        },
    }
