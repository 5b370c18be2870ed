"""Misuse gets an error that names the argument and shows the fix."""

import math
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import sam_optax as s
from tests import problem

PARAMS = problem.params()
SGD = optax.sgd(0.1)


def loss(params):
    return problem.loss(params, problem.batch(0))


def with_aux(params):
    return loss(params), 0.0


def update(tx=None, *, grads=PARAMS, params=PARAMS, state=None, **keywords):
    tx = tx or s.looksam()
    state = tx.init(PARAMS) if state is None else state
    keywords = {"grad_fn": jax.grad(loss), **keywords}
    return jax.eval_shape(lambda state: tx.update(grads, state, params, **keywords), state)


# fmt: off
MISUSES = {
    "negative rho": (lambda: s.sam(-0.1), "`rho`.*`rho=0.05`"),
    "NaN rho": (lambda: s.looksam(math.nan), "`rho`.*`rho=0.05`"),
    "infinite rho": (lambda: s.perturbation(jnp.array(math.inf)), "`rho`.*finite"),
    "no brackets": (lambda: s.sam(s.AutoRadius), "`rho=AutoRadius` lacks its brackets"),
    "text rho": (lambda: s.sam("0.05"), "`rho` must be a number"),
    "vector rho": (lambda: s.sam(jnp.ones(2)), "`rho`.*`rho=0.05`"),
    "optimiser as rho": (lambda: s.sam(SGD), "`rho`.*optax.chain"),
    "optimiser's factory as rho": (lambda: update(s.sam(optax.sgd)), "`rho`.*optax.chain"),
    "negative schedule": (lambda: s.sam(optax.linear_schedule(-1, 0, 5)).init(PARAMS), "`rho`.*≥ 0"),
    "p below 1": (lambda: s.dual_norm_ascent(0.5), "`p`.*from 1"),
    "k of 0": (lambda: s.looksam(k=0), "`k`.*`k=5`"),
    "fractional k": (lambda: s.looksam(k=2.5), "`k`.*whole"),
    "negative alpha": (lambda: s.looksam(alpha=-1), "`alpha`.*`alpha=0.3`"),
    "gsam without alpha": (lambda: s.gsam(alpha=None), "`alpha`.*`alpha=0.4`"),
    "integer g_v": (lambda: s.looksam(g_v_dtype=jnp.int8), "`g_v_dtype`.*bfloat16"),
    "unknown g_v_dtype": (lambda: s.looksam(g_v_dtype="bf16"), "`g_v_dtype`.*bfloat16"),
    "injected g_v_dtype": (lambda: optax.inject_hyperparams(s.looksam)(g_v_dtype=jnp.bfloat16).init(PARAMS), "`g_v_dtype`.*inject_hyperparams"),
    "fractional start": (lambda: s.sam(start_step=0.75), "`start_step`.*whole"),
    "float8 g_v": (lambda: s.looksam(g_v_dtype=jnp.float8_e4m3fn), "`g_v_dtype`.*16 bits"),
    "a start that would wrap round": (lambda: s.sam(start_step=np.int64(2**32)), r"`start_step`.*2\*\*31"),
    "a period that would wrap round": (lambda: s.looksam(k=2**32 + 1), r"`k`.*2\*\*31"),
    "a misspelt option": (lambda: s.sam(axisname="batch"), "'axisname'.*axis_name"),
    "loss as tx": (lambda: s.check_setup(loss, PARAMS, s.sam()), r"check_setup\(tx, params, loss_fn"),
    "negative eta": (lambda: s.asam(eta=-1), "`eta`"),
    "theta of 0": (lambda: s.vasso(theta=0), "`theta`.*above 0"),
    "decay above 1": (lambda: s.friendly_sam(decay=2), "`decay`.*0 to 1"),
    "max_ratio of 0": (lambda: s.look_layer_sam(0.1, max_ratio=0), "`max_ratio`"),
    "no ascent steps": (lambda: s.multistep_sam(steps=0), "`steps`"),
    "ball without projection": (lambda: s.projected_ascent(p=3), "`p`.*projection"),
    "uncalled ascent": (lambda: s.sam(ascent=s.adaptive_ascent), "`ascent`.*note the call"),
    "method as ascent": (lambda: s.looksam(ascent=s.sam()).init(PARAMS), "`ascent`.*direction"),
    "perturbation as ascent": (lambda: s.vasso(ascent=s.perturbation()).init(PARAMS), "`ascent`.*radius"),
    "rho as optimiser": (lambda: s.momentum_sam(0.1, SGD), "`optimizer`.*optax.sgd"),
    "SAM inside momentum_sam": (lambda: s.momentum_sam(optax.chain(s.sam(), SGD), 0.1).init(PARAMS), "`optimizer`.*already perturbed"),
    "eval_params of SAM": (lambda: s.eval_params(s.sam().init(PARAMS), PARAMS), "`state`.*as they are"),
    "rho as rule": (lambda: s.custom_sam(0.05), "`rule`.*lambda"),
    "rule of another shape": (lambda: update(s.custom_sam(lambda g, g_s: (g, g_s))), "`rule`.*shaped like"),
    "no grad_fn": (lambda: update(grad_fn=None), "`grad_fn`.*grad_fn=jax.grad"),
    "no grad_fn before the start": (lambda: update(s.sam(start_step=9), grad_fn=None), "`grad_fn`"),
    "gradient as grad_fn": (lambda: update(grad_fn=PARAMS), "a dict as `grad_fn`"),
    "no params": (lambda: update(params=None), r"`params`.*update\(grads, state, params"),
    "ascent without params": (lambda: update(s.layerwise_ascent(), params=None), "`params`"),
    "projected ascent alone": (lambda: update(s.projected_ascent()), "`rho=`"),
    "value and grads": (lambda: update(grad_fn=jax.value_and_grad(loss)), r"`grad_fn`.*item \[1\]"),
    "grads and aux": (lambda: update(grad_fn=jax.grad(with_aux, has_aux=True)), r"`grad_fn`.*item \[0\]"),
    "loss as grad_fn": (lambda: update(grad_fn=loss), "`grad_fn`.*shaped like"),
    "loss as grad_fn of one array": (lambda: s.sam().update(jnp.ones(2), s.sam().init(jnp.ones(2)), jnp.ones(2), grad_fn=jnp.sum), "`grad_fn`.*shaped like"),
    "aux from value_fn": (lambda: update(grad_fn=None, value_fn=with_aux), r"`value_fn`.*\[0\]"),
    "pair as grads": (lambda: update(grads=(0.0, PARAMS)), "`grads`.*shaped like"),
    "remainder as refresh": (lambda: update(refresh=3), "`refresh`.*step % k == 0"),
    "axis_name on update": (lambda: update(axis_name="batch"), r"sam\(rho, axis_name='batch'\)"),
    "rho on update": (lambda: update(rho=1.0), "does not use `rho`"),
    "probe on update": (lambda: update(probe=True), "does not use `probe`"),
    "a fraction on momentum_sam's update": (lambda: update(s.momentum_sam(SGD, 0.1), ascent_fraction=0.5), "does not use `ascent_fraction`"),
    "mask of another structure": (lambda: s.sam(mask={"dense": True}).init(PARAMS), "`mask`.*prefix"),
    "mask of arrays": (lambda: s.sam(mask=PARAMS).init(PARAMS), "`mask`.*Python bool"),
    "mask function that returns nothing": (lambda: s.sam(mask=lambda p: None).init(PARAMS), "`mask`.*Python bool"),
    "no normalisation layer": (lambda: s.sam(mask=s.normalization_mask).init(PARAMS["dense"]), "no normalisation layer"),
    "a temperature is no normalisation layer": (lambda: s.normalization_mask({"scale": jnp.ones(())}), "no normalisation layer"),
    "inside masked": (lambda: optax.masked(s.sam(), {"dense": True, "norm": False}).init(PARAMS), "`mask=`"),
    "inside partition": (lambda: optax.partition({0: s.looksam(), 1: SGD}, {"dense": 0, "norm": 1}).init(PARAMS), "`mask=`"),
    "another method's state": (lambda: update(state=s.sam().init(PARAMS)), r"`state`.*SAMState.*tx.init"),
    "another model's state": (lambda: update(state=s.looksam().init(PARAMS["dense"])), "`state`.*g_v.*tx.init"),
    "another model's momentum": (lambda: update(s.momentum_sam(SGD, 0.1), state=s.momentum_sam(SGD, 0.1).init(jnp.ones(1))), "`state`.*momentum_grad"),
    "eval_params of another model": (lambda: s.eval_params(s.momentum_sam(SGD, 0.1).init(jnp.ones(1)), jnp.ones(3)), "`state`.*`params`"),
    "schedule in one line": (lambda: s.value_and_grad(loss, optax.constant_schedule(0.1)), "`rho`.*pass its value"),
    "state in one line": (lambda: s.value_and_grad(loss, ascent=s.smoothed_ascent())(PARAMS), "`ascent`.*optax.chain"),
    "unannounced aux": (lambda: s.value_and_grad(with_aux)(PARAMS), "`has_aux=True`"),
}
# fmt: on


@pytest.mark.parametrize("name", MISUSES)
def test_misuse(name):
    call, message = MISUSES[name]
    with pytest.raises((TypeError, ValueError), match=message):
        call()


def test_the_core_imports_no_extra():
    extras = "{'chex', 'flax', 'matfree', 'matplotlib', 'sklearn', 'tqdm', 'sam_optax.analysis'}"
    code = f"import sys, sam_optax; print(sorted({extras} & set(sys.modules)))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "[]"


def test_making_a_method_does_not_start_jax():
    code = (
        "import jax, optax, sam_optax; sam_optax.looksam(optax.linear_schedule(0.1, 0, 9));"
        " jax.config.update('jax_num_cpu_devices', 3); print(len(jax.devices('cpu')))"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "3"


def test_momentum_sam_refuses_half_precision_weights():
    with pytest.raises(s.SetupError, match="drift by rounding"):
        s.momentum_sam(SGD, 0.1).init(jnp.ones(2, jnp.bfloat16))
