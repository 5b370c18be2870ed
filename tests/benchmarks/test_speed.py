"""The timed arms must be the algorithms that they are named for. Nothing here is timed."""

import json

import chex
import flax.linen as nn
import jax
import jax.numpy as jnp
import optax
import pytest

from benchmarks.common.models import MLP
from benchmarks.speed import (
    adapter_steps,
    cheap_steps,
    microbatch_steps,
    sharded_steps,
    speed_tables,
    step_time,
    steps,
)
from benchmarks.speed.canonical_conv import canonical_conv


@pytest.fixture(autouse=True)
def visible_steps(monkeypatch):
    monkeypatch.setattr(steps, "base_optimizer", lambda: optax.sgd(0.1, momentum=0.9))


@pytest.fixture(scope="module")
def problem():
    return steps.classification(MLP((8,)), batch_size=16, side=4)


def differ(a, b):
    return optax.tree.norm(optax.tree.sub(a, b)) > 1e-3


@pytest.mark.thorough
def test_core_arms_take_the_same_steps_and_keep_what_they_should(problem):
    arms = {name: recipe.compile(*problem) for name, recipe in steps.core_recipes().items()}
    weights = {name: arm()[0] for name, arm in arms.items()}
    chex.assert_trees_all_close(weights["sam"], weights["contrib, opaque"], atol=1e-5)
    chex.assert_trees_all_close(weights["looksam, static"], weights["looksam, counter"], atol=1e-5)
    assert differ(weights["sam"], weights["base"])
    assert differ(weights["looksam, static"], weights["base"])

    def trees(name):
        return (arms[name].carried_bytes - arms["base"].carried_bytes) / steps.nbytes(problem[1])

    kept = [trees(name) for name in ("sam", "looksam, static", "looksam, static, bfloat16")]
    assert kept == pytest.approx([0, 1, 0.5], abs=0.04)


@pytest.mark.thorough
def test_step_equals_the_step_by_hand(problem):
    arms = {name: x.compile(*problem) for name, x in cheap_steps.sam_both_ways().items()}
    weights = {name: arm()[0] for name, arm in arms.items()}
    chex.assert_trees_all_close(weights["sam"], weights["sam, by hand"], atol=1e-5)
    assert "| sam | " in speed_tables.tables({"mlp-step": steps.measure(arms, 1)})["step-by-hand"]


@pytest.mark.thorough
def test_microbatches_take_the_same_step_in_less_memory(monkeypatch):
    monkeypatch.setattr(microbatch_steps, "METHODS", ("base", "sam"))
    arms = microbatch_steps.arms(*steps.classification(MLP((64,)), batch_size=1024, side=4))
    chex.assert_trees_all_close(arms["sam"]()[0], arms["sam, in parts"]()[0], atol=1e-5)
    assert arms["sam, in parts"].temporary_bytes < arms["sam"].temporary_bytes / 4
    tables = speed_tables.tables({"mlp-microbatches": steps.measure(arms, 0)})
    assert "| MLP | sam | " in tables["microbatches"]


@pytest.mark.parametrize("adapter", ["linen", "nnx"])
@pytest.mark.thorough
def test_adapter_equals_the_loop_by_hand_and_adds_no_buffer(problem, adapter):
    if adapter == "linen":
        arms = adapter_steps.linen_arms(*problem)
    else:
        arms = adapter_steps.nnx_arms((8,), problem[2])
    by_hand, adapted = (
        [x for x in jax.tree.leaves(arm()) if x.dtype == jnp.float32] for arm in arms.values()
    )
    chex.assert_trees_all_close(by_hand, adapted, atol=1e-5)
    assert arms["adapter"].peak_bytes < arms["by hand"].peak_bytes + steps.nbytes(problem[1]) / 2


@pytest.mark.devices
@pytest.mark.thorough
def test_sharded_arms_differ_only_in_whose_gradient_perturbs(problem):
    local, whole = (
        {name: jax.device_get(arm()[0]) for name, arm in build(*problem).items()}
        for build in (sharded_steps.m_sharpness_arms, sharded_steps.fsdp_arms)
    )
    chex.assert_trees_all_close(local["base"], whole["base"], atol=1e-5)
    assert differ(local["sam"], whole["sam"])
    assert differ(whole["looksam, static"], whole["base"])


@pytest.mark.parametrize(("strides", "padding"), [(1, "SAME"), (2, "SAME"), ((3, 2), "VALID")])
def test_canonical_conv_has_the_usual_gradients(strides, padding):
    x = jax.random.normal(jax.random.key(0), (2, 8, 7, 3))
    layer = nn.Conv(4, (3, 2), strides, padding)
    params = layer.init(jax.random.key(1), x)

    def gradients(layer):
        return jax.jit(jax.grad(lambda p, x: jnp.sin(layer.apply(p, x)).sum(), (0, 1)))(params, x)

    ours = layer.clone(conv_general_dilated=canonical_conv)
    chex.assert_trees_all_close(gradients(ours), gradients(layer), atol=1e-4)


def test_ratios_are_taken_round_by_round():
    def arm(seconds, peak):
        return {"step_seconds": seconds, "peak_bytes": peak}

    arms = {"by hand": arm([1, 10, 100], 100), "adapter": arm([3, 10, 200], 150)}
    table = speed_tables.tables({"linen": {"arms": arms}})["adapters"]
    assert "| linen | 2.00 (1.50–2.50) | 1.500 |" in table


def test_command_prints_the_device_and_resumes(problem, monkeypatch, tmp_path, capsys):
    builds = [lambda: adapter_steps.linen_arms(*problem)]
    monkeypatch.setitem(step_time.SECTIONS, "linen", (lambda: builds.pop()(), 2))
    command = ["--sections", "linen", "--results", str(tmp_path / "speed.json")]
    step_time.main(command)
    first = capsys.readouterr().out
    step_time.main(command)
    assert capsys.readouterr().out == first
    assert "(cpu)" in first
    saved = json.loads((tmp_path / "speed.json").read_text())
    assert len(saved["linen"]["arms"]["adapter"]["step_seconds"]) == 2
