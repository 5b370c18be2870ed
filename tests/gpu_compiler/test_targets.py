"""Holds the small setting of `python -m benchmarks.gpu` to the formulas in plain JAX.

This needs `jax[cuda12]` but no GPU, so it runs only when named: `pytest tests/gpu_compiler`.
"""

import collections
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from benchmarks.gpu.count_tables import copy_bytes

# For each static step: its gradients, and its passes that measure whole trees.
STEPS = {
    "sam": (2, 1),
    "reuse": (1, 1),
    "refresh": (2, 3),
    "momentum": (1, 1),
    "recommended": (3, 3),
}
# Room for scalars and partial sums: a hundredth of a copy of the parameters.
ROOM = 0.01
# The old `g_v` is kept until the new one is known to be finite, so `g` cannot use its memory.
KEPT = {("refresh", "peak"): 0.5}
# Beyond the static step. At a branch XLA stores `g` and `u` whole and in float32, in plain JAX too.
AT_THE_BRANCH = {"reuse": 4.5, "refresh": 7.1, "peak": 0.7}

each_step = pytest.mark.parametrize("arm", STEPS)
each_layout = pytest.mark.parametrize("layout", ["data", "fsdp"])


def run(folder, *flags):
    path = folder / "counts.json"
    command = [sys.executable, "-m", "benchmarks.gpu", "--small", "--results", path, *flags]
    # In a process of its own, since conftest.py changes the compiler's flags and the precision.
    environment = {**os.environ, "XLA_FLAGS": ""}
    subprocess.run(command, check=True, cwd=Path(__file__).parents[2], env=environment)
    return json.loads(path.read_text())["settings"]


@pytest.fixture(scope="module")
def one_gpu(tmp_path_factory):
    return run(tmp_path_factory.mktemp("one"))[0]


@pytest.fixture(scope="module")
def eight_gpus(tmp_path_factory):
    flags = "--layouts", "data", "fsdp", "--arms", "adamw", *STEPS
    return {x["layout"]: x for x in run(tmp_path_factory.mktemp("eight"), *flags)}


def counts(result, arm, whose="ours", branch=None):
    """Of a whole step, with its traffic and peak in copies of the parameters."""
    found = result[whose][arm]
    total = collections.Counter(found["outside"])
    total.update(found[branch] if branch else {})
    total["traffic"] /= copy_bytes(result)
    total["peak"] = found["peak"] / copy_bytes(result)
    return total


@pytest.mark.parametrize("cost", ["kernels", "traffic", "peak"])
@each_step
def test_a_step_costs_no_more_than_its_plain_formula(one_gpu, arm, cost):
    assert one_gpu["ours"][arm].keys() == {"outside", "peak"}, "A static step has no branch."
    ours, plain = (counts(one_gpu, arm, whose)[cost] for whose in ("ours", "plain"))
    assert 0 < ours <= plain + KEPT.get((arm, cost), 0) + ROOM


@pytest.mark.parametrize(
    ("branch", "arm"), [("cheaper branch", "reuse"), ("dearer branch", "refresh")]
)
def test_the_counter_costs_a_static_step_and_the_branch_s_edges(one_gpu, branch, arm):
    counted, static = counts(one_gpu, "counter", branch=branch), counts(one_gpu, arm)
    assert counted["traffic"] <= static["traffic"] + AT_THE_BRANCH[arm] + ROOM
    assert counted["kernels"] <= counts(one_gpu, "counter", "plain", branch)["kernels"]


def test_the_counter_holds_little_more_than_the_larger_static_step(one_gpu):
    static = max(counts(one_gpu, arm)["peak"] for arm in ("reuse", "refresh"))
    assert counts(one_gpu, "counter")["peak"] <= static + AT_THE_BRANCH["peak"]


@pytest.mark.parametrize("branch", ["cheaper branch", "dearer branch"])
def test_a_branch_copies_no_leaf(one_gpu, branch):
    assert not one_gpu["ours"]["counter"][branch].get("copies")


@each_layout
@each_step
def test_only_a_gradient_gathers_the_weights(eight_gpus, layout, arm):
    ours, base = (counts(eight_gpus[layout], name) for name in (arm, "adamw"))
    assert bool(base["all-gather"]) == (layout == "fsdp")
    assert ours["all-gather"] <= STEPS[arm][0] * base["all-gather"]
    assert ours["gathered"] <= STEPS[arm][0] * base["gathered"]


@each_layout
@each_step
def test_a_pass_that_measures_takes_one_all_reduce_at_most(eight_gpus, layout, arm):
    ours, base = (counts(eight_gpus[layout], x)["scalar all-reduce"] for x in (arm, "adamw"))
    assert ours <= base + STEPS[arm][1]


def test_the_recommended_call_holds_little_more_than_the_base_step(one_gpu):
    assert counts(one_gpu, "recommended")["peak"] <= 1.15 * counts(one_gpu, "adamw")["peak"]
