"""Runs the notebooks, or those named, at their small setting: `python notebooks/execute.py`."""

import os
import sys
import tempfile
import time
from pathlib import Path

import nbformat
from jupyter_client.kernelspec import KernelSpecManager
from jupyter_client.manager import AsyncKernelManager
from nbclient import NotebookClient

# Each notebook, and how many devices a CPU is split into. An accelerator is used if there is one.
RUNS = [
    ("quick_start", 1),
    ("seeing_flatness", 1),
    ("colab_tpu", 8),
    ("colab_tpu", 1),
    ("fine_tuning", 1),
]


def execute(path: Path, devices: int) -> None:
    """Raises if a cell fails. The file is left as it is."""
    notebook = nbformat.read(path, as_version=4)
    if any(cell.get("outputs") for cell in notebook.cells):
        raise ValueError(f"{path.name} was saved with its outputs. Clear them.")
    check = f"import jax; assert jax.device_count('cpu') == {devices}, jax.devices()"
    strict = "import warnings, sam_optax; warnings.simplefilter('error', sam_optax.SAMWarning)"
    notebook.cells.insert(0, nbformat.v4.new_code_cell(strict))
    notebook.cells.append(nbformat.v4.new_code_cell(check))
    settings = {"SAM_OPTAX_SMALL": "1", "JAX_NUM_CPU_DEVICES": str(devices)}
    # With no folders to search, "python3" is this interpreter, not one of the user's kernels.
    kernel = AsyncKernelManager(kernel_spec_manager=KernelSpecManager(kernel_dirs=[]))
    with tempfile.TemporaryDirectory() as folder:
        NotebookClient(notebook, kernel, timeout=900).execute(
            cwd=folder, env=os.environ | settings, cleanup_kc=True
        )


def main() -> None:
    known = dict(RUNS).keys()
    if (chosen := set(sys.argv[1:]) or known) - known:
        sys.exit(f"The notebooks are: {', '.join(known)}.")
    for name, devices in (run for run in RUNS if run[0] in chosen):
        print(f"{name}.ipynb, CPU split in {devices}: ", end="", flush=True)
        start = time.perf_counter()
        execute(Path(__file__).with_name(f"{name}.ipynb"), devices)
        print(f"passed in {time.perf_counter() - start:.0f} s")


if __name__ == "__main__":
    main()
