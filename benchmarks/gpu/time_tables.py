"""The accelerator benchmark's saved results as Markdown."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.common import timing
from benchmarks.common.tables import markdown

# The most that a step may take on a GPU, as a multiple of the base step.
GPU_TARGETS = {
    "sam": 2.02,
    "looksam, counter": 1.23,
    "looksam, static": 1.23,
    "recommended call": 1.25,
}


def _seconds(part: Mapping[str, Any]) -> dict[str, np.ndarray]:
    return {name: np.array(arm["step_seconds"]) for name, arm in part["arms"].items()}


def table(part: Mapping[str, Any]) -> str:
    seconds, rows = _seconds(part), []
    for name, arm in part["arms"].items():
        low, median, high = timing.ratio(seconds, name, "base")
        rows.append(
            [
                name,
                f"{1000 * np.median(seconds[name]):.2f}",
                f"{median:.3f} ({low:.3f}–{high:.3f})",
                f"{arm['peak_bytes'] / 2**20:.1f}",
                f"{arm['compile_seconds']:.1f}",
            ]
        )
    return markdown(["Arm", "Step (ms)", "× base", "Peak memory (MiB)", "Compile (s)"], rows)


def verdict(part: Mapping[str, Any], platform: str, small: bool) -> str:
    if platform != "gpu" or small:
        return "No verdict: the targets are for the full-size models on a GPU."
    lines = []
    for name, target in GPU_TARGETS.items():
        _, median, _ = timing.ratio(_seconds(part), name, "base")
        outcome = "met" if median <= target else "MISSED"
        lines.append(f"- {name}: {median:.3f} × base, target {target}: {outcome}")
    return "\n".join(lines)


def section(results: Mapping[str, Any]) -> str:
    versions = ", ".join(f"{name} {version}" for name, version in results["versions"].items())
    parts = [
        f"{part['title']}.\n\n{table(part)}" if "arms" in part else f"`{name}`: {part['summary']}."
        for name, part in results["parts"].items()
    ]
    return "\n\n".join([f"### {results['hardware']}", f"With {versions}.", *parts])


def sections(folder: Path) -> str:
    found = [section(json.loads(path.read_text())) for path in sorted(folder.glob("*.json"))]
    return "\n\n".join(found) or "**Nothing has been timed on a GPU or TPU.**"
