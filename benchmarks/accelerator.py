"""Runs the tests on this machine's GPU or TPU, then times three models, and saves the results."""

import argparse
import dataclasses
import datetime
import importlib.metadata
import importlib.util
import json
import os
import platform
import re
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jax

import sam_optax
from benchmarks.common.processes import isolated
from benchmarks.common.saving import RESULTS, save
from benchmarks.gpu import time_tables

PUBLISHED = RESULTS / "accelerators"
TESTS = {
    "test-methods": ["tests/methods", "tests/ascents", "tests/params", "tests/numerics"],
    "test-frame": ["tests/frame", "tests/guards", "tests/setup"],
    "test-step": ["tests/training"],
    "test-flax": ["tests/test_linen.py", "tests/test_nnx.py", "tests/test_demo.py"],
    "test-keras": ["tests/test_keras.py", "tests/test_keras_held_out.py"],
    "test-analysis": ["tests/analysis"],
    "test-compression": ["tests/compression"],
    "test-benchmarks": ["tests/benchmarks"],
}
SMALL_TESTS = ["tests/methods/test_contract.py", "tests/frame/devices", "-k", "float64 or fsdp"]
MODELS = ["mlp", "wrn", "vit"]


def describe_machine() -> dict[str, Any]:
    device = jax.devices()[0]
    installed = {d.name.lower(): d.version for d in importlib.metadata.distributions()}
    wanted = re.compile("jax|jaxlib|jax.cuda.*plugin|libtpu|optax|flax")
    versions = {name: version for name, version in installed.items() if wanted.fullmatch(name)}
    return {
        "hardware": device.device_kind,
        "platform": device.platform,
        "versions": {
            "python": platform.python_version(),
            "sam_optax": sam_optax.__version__,
            **dict(sorted(versions.items())),
        },
    }


def run_tests(paths: list[str], may_share_device: bool) -> dict[str, Any]:
    command = [sys.executable, "-m", "pytest", "-q", "-rfEs", "--skip-missing", "-o", "addopts="]
    if may_share_device and importlib.util.find_spec("xdist"):
        command += ["--numprocesses", "auto", "--maxprocesses", "8"]
    # With XLA's full optimisation, which the tests otherwise turn down.
    environment = {"XLA_FLAGS": "", "JAX_NUM_CPU_DEVICES": "1", **os.environ}
    result = subprocess.run(
        [*command, "-m", "not thorough", *paths],
        cwd=RESULTS.parents[1],
        env=environment,
        text=True,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
    )
    print(result.stdout, flush=True)
    # 5 means that every file was skipped.
    return {"passed": result.returncode in (0, 5), "summary": result.stdout.splitlines()[-1]}


def time_model(name: str, small: bool, batch_size: int | None, rounds: int) -> dict[str, Any]:
    from benchmarks.gpu import timed_steps  # Only this needs Flax.

    workload = (timed_steps.SMALL if small else timed_steps.FULL)[name]
    workload = dataclasses.replace(workload, batch_size=batch_size or workload.batch_size)
    return timed_steps.measure(workload, rounds)


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.accelerator", description=__doc__)
    parser.add_argument("--small", action="store_true", help="tiny models, for a check on a CPU")
    parser.add_argument("--parts", nargs="+", choices=[*TESTS, *MODELS], help="default: all")
    parser.add_argument("--model", choices=MODELS, help="time only this one")
    parser.add_argument("--batch-size", type=int, help="lower it if memory runs out")
    parser.add_argument("--rounds", type=int, default=20, help="timed rounds (default: 20)")
    parser.add_argument("--results", type=Path, help="the JSON file to add each part to")
    args = parser.parse_args(argv)
    if args.rounds < 1:
        parser.error("--rounds must be at least 1.")
    if args.batch_size is not None and args.batch_size < 32:
        parser.error("--batch-size must be at least 32, since one ascent takes a sixteenth of it.")
    machine = isolated(describe_machine)
    if machine["platform"] == "cpu" and not args.small:
        parser.error(
            "JAX sees no GPU or TPU, and the full-size models are too slow for a CPU. Install JAX"
            " for your accelerator, or pass --small."
        )
    name = re.sub(r"\W+", "-", machine["hardware"].lower())
    path = args.results or (None if args.small else PUBLISHED / f"{name}.json")
    results = json.loads(path.read_text()) if path and path.exists() else {**machine, "parts": {}}
    if any(results[key] != value for key, value in machine.items()):
        parser.error(f"{path} is from other hardware or versions. Move it, or pass --results.")

    print(f"Device: {machine['hardware']}. The steps run on the first device.", flush=True)
    tests = {"test-methods": SMALL_TESTS} if args.small else TESTS
    for part in [args.model] if args.model else args.parts or [*tests, *MODELS]:
        if part in TESTS:
            if not importlib.util.find_spec("pytest"):
                print(f"Skipped {part}, which needs pytest.", flush=True)
                continue
            found = run_tests(tests.get(part, SMALL_TESTS), machine["platform"] == "gpu")
        else:
            try:
                found = isolated(time_model, part, args.small, args.batch_size, args.rounds)
            except ImportError as error:
                print(f"Skipped {part}, since an import failed: {error}", flush=True)
                continue
            print(time_tables.verdict(found, machine["platform"], args.small), flush=True)
        results["parts"][part] = {"date": str(datetime.date.today()), **found}
        if path:
            save(path, f"{json.dumps(results)}\n".encode())
    print(f"\n{time_tables.section(results)}\n" + (f"\nSaved to {path}." if path else ""))
    if not all(part.get("passed", True) for part in results["parts"].values()):
        parser.exit(1, "Some tests failed.\n")


if __name__ == "__main__":
    main()
