"""Holds the small setting of `python -m benchmarks.gpu` to what each formula needs.

This needs `jax[cuda12]` but no GPU, so it runs only when named: `pytest tests/gpu_compiler`.
"""

import collections
import json
import os
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

import pytest

from benchmarks.gpu.count_tables import copy_bytes

# Traffic and memory are in copies of the float32 parameters. The model computes in bfloat16, so a
# gradient is half a copy, and so are the weights that it is taken at.
W = MEMORY = FLOAT32 = 1.0
G = POINT = 0.5
CAST, PERTURB = W + POINT, W + G + POINT
ADAMW = G + 2 * 3 * W  # It reads and writes the weights and two moments.
# For the biases and one pass's partial sums. The least pass, over one matrix of `g`, is 0.125.
ROOM = 0.01


class Needs(NamedTuple):
    """What a formula needs. `traffic` and `trees` are beyond those of AdamW's step."""

    gradients: int
    batches: float  # The rows of all those gradients.
    rounds: int  # Of sums over whole trees, of which each must wait for the one before.
    traffic: float
    trees: int


STEPS = {
    # ‖g‖, and w + ε̂.
    "sam": Needs(2, 2, 1, G + PERTURB, 0),
    # ‖g‖. AdamW's pass reads `g_v` too.
    "reuse": Needs(1, 1, 1, G + MEMORY, 1),
    # As `sam`. AdamW's pass reads `g` too, for ⟨g, g_s⟩. One more pass makes `g_v` and its norm.
    "refresh": Needs(2, 2, 3, G + PERTURB + G + (2 * G + MEMORY), 1),
    # The new momentum's norm, from the old one and `g`. AdamW's pass reads and writes it too.
    "momentum": Needs(1, 1, 1, (MEMORY + G) + 2 * MEMORY, 1),
    # ‖g_a‖, and w + ε̂ with ‖w‖. Then the angle between two gradients of a sixteenth, and ‖g_s‖.
    "recommended": Needs(3, 1 + 2 / 16, 2, G + PERTURB + 2 * G + G, 0),
}
# XLA stores what enters or leaves a branch in float32: it widens `g`, and AdamW reads a wide `u`.
EDGES = (G + FLOAT32) + (FLOAT32 - G)
BRANCHES = {
    # ‖g‖, and `u` from `g` and `g_v`.
    "cheaper branch": Needs(1, 1, 1, EDGES + FLOAT32 + (2 * FLOAT32 + MEMORY), 1),
    # ‖g‖; w + ε̂; `u` with ⟨g, g_s⟩; and `g_v` with its norm.
    "dearer branch": Needs(
        2,
        2,
        3,
        EDGES + FLOAT32 + (W + FLOAT32 + POINT) + (G + 2 * FLOAT32) + (2 * FLOAT32 + MEMORY),
        1,
    ),
}
# Where the package spends more than the formula needs, and on what.
EXTRA_TRAFFIC = {
    # ‖g_v‖ has a pass of its own. The old `g_v` is read, to keep it if the new one is not finite.
    "refresh": 2 * G + MEMORY,
    # The new `g_v` is stored, and one more pass chooses between it and the old one.
    "dearer branch": 3 * MEMORY,
    # w + ε̂ is made twice: for the angle, and for the whole batch. Made once, it raises the peak.
    "recommended": W + POINT,
}
# The old `g_v` is kept, so `g` cannot wait for `g_s` in its place.
EXTRA_PEAK = {"refresh": G}

each_step = pytest.mark.parametrize("arm", STEPS)
each_step_and_branch = pytest.mark.parametrize("name", STEPS | BRANCHES)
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


def any_step(result, name, whose="ours"):
    """The counts of a static step, or of a step through one branch of LookSAM's counter."""
    arm, branch = ("counter", name) if name in BRANCHES else (name, None)
    return counts(result, arm, whose, branch)


@each_step
def test_a_static_step_has_no_branch(one_gpu, arm):
    assert one_gpu["ours"][arm].keys() == {"outside", "peak"}


@each_step_and_branch
def test_the_matrix_products_are_those_of_the_formula_s_gradients(one_gpu, name):
    needs, base = (STEPS | BRANCHES)[name], counts(one_gpu, "adamw")["operations"]
    assert any_step(one_gpu, name)["operations"] == needs.batches * base > 0


@each_step_and_branch
def test_the_traffic_is_that_of_the_formula_s_passes(one_gpu, name):
    needs, base = (STEPS | BRANCHES)[name], counts(one_gpu, "adamw")["traffic"]
    activations = base - CAST - ADAMW  # What one gradient of the whole batch reads and writes.
    wanted = base + (needs.batches - 1) * activations + needs.traffic + EXTRA_TRAFFIC.get(name, 0)
    assert base < any_step(one_gpu, name)["traffic"] <= wanted + needs.rounds * ROOM


@each_step_and_branch
def test_it_takes_no_more_kernels_than_the_formula_in_plain_jax(one_gpu, name):
    ours, plain = (any_step(one_gpu, name, whose)["kernels"] for whose in ("ours", "plain"))
    assert counts(one_gpu, "adamw")["kernels"] < ours <= plain


@each_step_and_branch
def test_no_leaf_is_copied(one_gpu, name):
    assert not any_step(one_gpu, name)["copies"]


@each_step
def test_a_static_step_holds_only_its_state_beyond_the_base_step(one_gpu, arm):
    """A gradient is used up before the next is made, and w + ε̂ takes the place of the cast `w`."""
    wanted = counts(one_gpu, "adamw")["peak"] + STEPS[arm].trees + EXTRA_PEAK.get(arm, 0)
    assert counts(one_gpu, arm)["peak"] <= wanted + ROOM


def test_the_counter_holds_no_more_than_the_same_branch_in_plain_jax(one_gpu):
    assert counts(one_gpu, "counter")["peak"] <= counts(one_gpu, "counter", "plain")["peak"] + ROOM


@each_layout
@each_step
def test_only_a_gradient_gathers_the_weights(eight_gpus, layout, arm):
    ours, base = (counts(eight_gpus[layout], name) for name in (arm, "adamw"))
    assert bool(base["all-gather"]) == (layout == "fsdp")
    assert ours["all-gather"] <= STEPS[arm].gradients * base["all-gather"]
    assert ours["gathered"] <= STEPS[arm].gradients * base["gathered"]


@each_layout
@each_step
def test_a_round_of_sums_takes_one_all_reduce_if_the_trees_are_split(eight_gpus, layout, arm):
    ours, base = (counts(eight_gpus[layout], x)["scalar all-reduce"] for x in (arm, "adamw"))
    assert ours <= base + (STEPS[arm].rounds if layout == "fsdp" else 0)
