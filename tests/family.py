"""Every method, with its float64 reference. One line here puts a method through the whole suite."""

import dataclasses
import math
from collections.abc import Callable

import jax
import numpy as np
import optax
import pytest

import sam_optax
from tests import problem, reference
from tests.problem import KERNEL, LAYERS, NORM_BIAS, NORM_SCALE, indicator

RHO = 0.2
ADAPTED, NORM_LAYER = indicator(KERNEL, NORM_SCALE), indicator(NORM_BIAS, NORM_SCALE)


@dataclasses.dataclass
class Method:
    name: str
    factory: Callable
    options: dict
    # (rho, mask=) -> a step for `reference.train`, on the weights of `problem`.
    reference: Callable
    # Parameter-sized trees in the state.
    trees: int = 0
    # Gradients that `update` itself takes over `problem.STEPS` steps.
    extra_gradients: int = problem.STEPS

    @property
    def wraps(self):
        return self.factory is sam_optax.momentum_sam

    @property
    def steers(self):
        return "rho" in self.options

    def optimizer(self, base=None, *, rho=RHO, inject=False, **options):
        """The method with a base optimiser, by default that of `reference.train`."""
        base = base or problem.base_optimizer()
        options = {"rho": rho, **self.options, **options}
        factory = self.factory
        if inject:
            functions = [k for k, v in options.items() if k != "rho" and callable(v)]
            factory = optax.inject_hyperparams(factory, static_args=functions)
        return factory(base, **options) if self.wraps else optax.chain(factory(**options), base)

    def weights(self, state, params):
        """The unperturbed weights."""
        return sam_optax.eval_params(state, params) if self.wraps else params

    def train(self, tx, params=None, step=None):
        params = problem.params() if params is None else params
        step = step or jax.jit(problem.make_step(tx))
        return problem.train(step, params, tx.init(params), read=self.weights)

    def expected(self, *, rho=RHO, shards=1, **options):
        step = self.reference(rho, **options)
        return reference.train(step, problem.W0, problem.numpy_grad_fns(shards))


def like(method, ascent=None, **fixed):
    """A reference with a fresh ascent each time, since some keep state."""
    return lambda rho, **options: method(
        rho, **{**fixed, **({"ascent": ascent()} if ascent else {}), **options}
    )


def _steered(rho, *, mask=1.0, on_own_rows=False, **options):
    """It has no use for `rho`, but a radius of 0 still means no SAM."""
    steered = reference.Steered(warmup=1, on_own_rows=on_own_rows, mask=mask)
    return (
        reference.sam(steered, ascent=steered, mask=mask, **options) if rho else reference.plain()
    )


def _mean(g, g_s):
    return jax.tree.map(lambda a, b: (a + b) / 2, g, g_s)


def _kernels(params):
    return jax.tree.map_with_path(lambda path, w: not path or "kernel" in str(path), params)


r, s = reference, sam_optax
_every_third = {"trees": 1, "extra_gradients": 3}
# fmt: off
METHODS = [
    Method("sam", s.sam, {}, r.sam),
    # `rho="auto"` without its warm-up, within which seven steps would hardly differ from SGD.
    Method("auto", s.sam, {"rho": s.AutoRadius(0.6, warmup_steps=0)}, _steered),
    Method("looksam", s.looksam, {"alpha": 0.3, "k": 3}, like(r.looksam, k=3), **_every_third),
    Method("look_layer_sam", s.look_layer_sam, {"alpha": 0.3, "k": 3, "max_ratio": 3.0}, like(r.looksam, lambda: r.Layerwise(LAYERS, 3.0), k=3), **_every_third),
    Method("asam", s.asam, {}, like(r.sam, lambda: r.Adaptive(ADAPTED))),
    Method("gsam", s.gsam, {}, r.gsam),
    Method("vasso", s.vasso, {"theta": 0.4}, like(r.sam, lambda: r.Smoothed(0.4)), trees=1),
    Method("friendly_sam", s.friendly_sam, {"sigma": 0.8, "decay": 0.6}, like(r.sam, lambda: r.Friendly(0.8, 0.6)), trees=1),
    Method("momentum_sam", s.momentum_sam, {}, r.momentum_sam, trees=1, extra_gradients=0),
    Method("gradient_norm_penalty", s.gradient_norm_penalty, {}, r.gradient_norm_penalty),
    Method("usam", s.usam, {}, like(r.sam, r.Unnormalized)),
    Method("multistep_sam", s.multistep_sam, {"steps": 2}, like(r.sam, lambda: r.Projected(2)), extra_gradients=14),
    Method("sam_on", s.sam, {"mask": s.normalization_mask}, like(r.sam, mask=NORM_LAYER)),
    Method("late_sam", s.sam, {"start_step": 2}, like(r.sam, start_step=2), extra_gradients=5),
    Method("custom_sam", s.custom_sam, {"rule": _mean}, like(r.gradient_norm_penalty, alpha=0.5)),
    Method("cram", s.cram, {"compress": s.compression.prune(0.4, mask=_kernels)}, like(r.cram, compress=lambda x, t: r.pruned(x, 0.4, KERNEL))),
]
# Other settings, and combinations that have no name.
COMBINATIONS = [
    Method("looksam_calibrated", s.looksam, {"k": 4}, like(r.looksam, k=4, alpha=None), trees=1, extra_gradients=2),
    Method("late_looksam", s.looksam, {"alpha": 0.3, "k": 3, "start_step": 2}, like(r.looksam, k=3, start_step=2), trees=1, extra_gradients=2),
    Method("looksam_adaptive", s.looksam, {"alpha": 0.3, "k": 3, "ascent": s.adaptive_ascent()}, like(r.looksam, lambda: r.Adaptive(ADAPTED), k=3), **_every_third),
    Method("looksam_on", s.looksam, {"alpha": 0.3, "k": 3, "mask": s.normalization_mask}, like(r.looksam, k=3, mask=NORM_LAYER), **_every_third),
    Method("looksam_smoothed", s.looksam, {"alpha": 0.3, "k": 3, "ascent": s.smoothed_ascent(0.4)}, like(r.looksam, lambda: r.Smoothed(0.4), k=3), trees=2, extra_gradients=3),
    Method("gsam_max_norm", s.gsam, {"ascent": s.dual_norm_ascent(math.inf)}, like(r.gsam, lambda: r.Ascent(math.inf))),
    Method("sam_p3", s.sam, {"ascent": s.dual_norm_ascent(3)}, like(r.sam, lambda: r.Ascent(3))),
    Method("gsam_projected_box", s.gsam, {"ascent": s.projected_ascent(3, step_size=0.4, p=math.inf)}, like(r.gsam, lambda: r.Projected(3, 0.4, math.inf)), extra_gradients=21),
]
# fmt: on
BY_NAME = {method.name: method for method in METHODS + COMBINATIONS}


def each(methods):
    return pytest.mark.parametrize("method", methods, ids=lambda method: method.name)


def each_thoroughly(methods):
    """A quick run takes one method of each build; `pytest -m ""` takes them all."""
    quick = ("sam", "auto", "looksam", "asam", "gsam", "vasso", "momentum_sam")
    thorough = pytest.mark.thorough
    return each([pytest.param(m, marks=() if m.name in quick else thorough) for m in methods])


every_method, every_combination = each_thoroughly(METHODS), each_thoroughly(METHODS + COMBINATIONS)


def assert_follows(path, expected, tolerance=2e-5, shards=1):
    """`path` is `expected`, which plain SGD's path is not."""
    np.testing.assert_allclose(path, expected, rtol=0, atol=tolerance)
    plain = reference.train(reference.plain(), problem.W0, problem.numpy_grad_fns(shards))
    assert abs(expected - plain[: len(expected)]).max() > max(20 * tolerance, 1e-3)
