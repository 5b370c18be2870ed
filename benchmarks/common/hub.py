"""Pretrained checkpoints, from the Hugging Face hub by name or from a folder."""

import json
from pathlib import Path
from typing import Any, NamedTuple

import jax

from benchmarks.common.data import DataError

Weights = dict[str, jax.Array]


class Download(NamedTuple):
    folder: Path
    config: dict[str, Any]
    weights: Weights


def download(source: str, variable: str, *other_files: str) -> Download:
    """Loads a name or a folder. The error names `variable`, by which a user gives another."""
    try:
        from huggingface_hub import snapshot_download
        from safetensors import SafetensorError
        from safetensors.flax import load_file
    except ModuleNotFoundError as error:
        raise DataError(f'{error}. Run `pip install ".[text]"`.') from error
    files, folder = ["config.json", "model.safetensors", *other_files], Path(source)
    try:
        if not folder.is_dir():
            folder = Path(snapshot_download(source, allow_patterns=files))
        config, weights, *_ = ((folder / file).resolve(strict=True) for file in files)
        with jax.ensure_compile_time_eval():
            return Download(folder, json.loads(config.read_bytes()), load_file(weights))
    except (OSError, ValueError, SafetensorError) as error:
        raise DataError(
            f"Could not load {source} ({error}). Check the name and the network, or set"
            f" {variable} to a folder that holds {', '.join(files)}."
        ) from error
