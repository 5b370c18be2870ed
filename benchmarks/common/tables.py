"""Markdown tables."""

import re
from collections.abc import Iterable, Sequence

import numpy as np


def markdown(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join(f"| {' | '.join(cells)} |" for cells in lines)


def without(text: str, *labels: str) -> str:
    """`text` less the `###` sections, the rows and the columns that have these labels."""
    found = set()

    def is_kept(label: str) -> bool:
        found.add(label)
        return label not in labels

    def shorter(table: re.Match[str]) -> str:
        header, _, *rows = (line[2:-2].split(" | ") for line in table[0].splitlines())
        columns = [i for i, label in enumerate(header) if is_kept(label)]
        kept = [[row[i] for i in columns] for row in rows if is_kept(row[0])]
        return markdown([header[i] for i in columns], kept)

    text = re.sub(r"(?m)^\|.*(\n\|.*)+", shorter, text)
    sections = re.split(r"(?m)^(?=### )", text)
    text = "".join(x for x in sections if is_kept(x.partition("\n")[0].removeprefix("### ")))
    if missing := set(labels) - found:
        raise ValueError(f"No section, row or column is labelled {sorted(missing)}.")
    return text.strip()


def mean_and_spread(values: np.ndarray, digits: int = 1) -> str:
    """Formats the mean and the sample standard deviation."""
    return f"{values.mean():.{digits}f} ± {values.std(ddof=1):.{digits}f}"
