"""Runs the README's example on the installed package, and compares what it prints with the text."""

import re
import subprocess
import sys
import tempfile
from pathlib import Path

readme = (Path(__file__).parents[1] / "README.md").read_text(encoding="utf-8")
(example,) = re.findall(r"```python\n(.*?)```", readme, re.DOTALL)
installed = "\nassert 'site-packages' in sam_optax.__file__, sam_optax.__file__"
with tempfile.TemporaryDirectory() as empty:
    command = [sys.executable, "-c", example + installed]
    output = subprocess.check_output(command, cwd=empty, text=True)
print(output, end="")
printed, claimed = re.findall(r"(\d+)%", output), re.findall(r"# About (\d+)%", example)
if not claimed or any(abs(int(a) - int(b)) > 2 for a, b in zip(printed, claimed, strict=True)):
    sys.exit(f"The README says about {claimed} per cent.")
