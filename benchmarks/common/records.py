"""Results that are computed once, saved as they arrive, and then read back."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from tqdm import tqdm

from benchmarks.common.saving import save


class Records(NamedTuple):
    """A JSON file with one result a line. With `read_only`, a missing result is an error."""

    path: Path
    read_only: bool = False

    def saved(self) -> dict[str, Any]:
        return json.loads(self.path.read_bytes()) if self.path.exists() else {}

    def get(self, key: str, compute: Callable[[], Any]) -> Any:
        if key not in self.saved():
            if self.read_only:
                raise LookupError(f"{self.path} lacks {key}. Run that table's command first.")
            found = {key: compute()}
            lines = (f"{json.dumps(k)}: {json.dumps(x)}" for k, x in (self.saved() | found).items())
            save(self.path, ("{\n" + ",\n".join(lines) + "\n}\n").encode())
            tqdm.write(f"{self.path.stem} {key}: {found[key]}")
        return self.saved()[key]
