"""The compiler's counts as Markdown, and the least time that they allow."""

import json
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeAlias

from benchmarks.common.saving import RESULTS
from benchmarks.common.tables import markdown
from benchmarks.gpu.arms import ARMS, BASE
from benchmarks.gpu.cards import CARDS
from benchmarks.gpu.counts import Counts
from benchmarks.gpu.plain import PERIOD

PUBLISHED = RESULTS / "gpu-compiler.json"
Result: TypeAlias = Mapping[str, Any]

_PARTS = {"outside": "outside", "cheaper branch": "reusing", "dearer branch": "refreshing"}
_LAYOUTS = {"data": "data parallelism", "fsdp": "FSDP"}
_COLLECTIVES = {
    "all-gather": "All-gathers",
    "reduce-scatter": "Reduce-scatters",
    "all-reduce": "All-reduces of gradients",
    "scalar all-reduce": "All-reduces of scalars",
}
_LEGEND = (
    "Traffic is the bytes that kernels other than matrix products read and write, and peak is XLA's"
    " plan of the memory, both in copies of the parameters. A branch shows the leaves that it"
    " copies in place of a peak. Plain JAX is the same formula with no guard against overflow or"
    " NaN; for `sam` it is `optax.contrib.sam` in opaque mode."
)
_RARE_COLLECTIVES = ("all-to-all", "collective-permute")
# The steps of one period of each method.
_PERIODS = {
    "`sam`": ["sam"],
    f"LookSAM-{PERIOD}": ["refresh", *["reuse"] * (PERIOD - 1)],
    "`momentum_sam`": ["momentum"],
    "The recommended call": ["recommended"],
}


def copy_bytes(result: Result) -> int:
    """The size of one copy of the float32 parameters."""
    return 4 * result["parameters"]


def _rows(result: Result) -> Iterator[tuple[str, str, str]]:
    """The title, arm and part of each row. A program with a branch takes three rows."""
    for name, arm in ARMS.items():
        parts = [part for part in _PARTS if part in result["ours"].get(name, ())]
        for part in parts:
            label = _PARTS[part] if name == "counter" else part
            yield arm.title + f": {label}" * (len(parts) > 1), name, part


def _kernel_cell(result: Result, whose: str, name: str, part: str) -> str:
    if part not in (found := result[whose].get(name, {})):
        return ""
    counts, unit = Counts(found[part]), copy_bytes(result)
    last = f"{found['peak'] / unit:.1f}" if part == "outside" else f"{counts['copies']} copied"
    return f"{counts['kernels']}, {counts['traffic'] / unit:.1f}, {last}"


def kernels(results: Sequence[Result]) -> str:
    """One model on one GPU, with two columns for each card."""
    first = results[0]
    columns = [(x, whose) for x in results for whose in ("ours", "plain") if x[whose]]
    header = [x["card"] + ", plain JAX" * (whose == "plain") for x, whose in columns]
    rows = [
        [title, *(_kernel_cell(x, whose, name, part) for x, whose in columns)]
        for title, name, part in _rows(first)
    ]
    caption = (
        f"{first['title']}: {first['parameters'] / 1e6:.1f}M parameters in {first['leaves']}"
        f" leaves, and {first['tokens']:,} tokens."
    )
    return f"{caption}\n\n{markdown(['Kernels, traffic, peak', *header], rows)}"


def memory(results: Sequence[Result]) -> str:
    """The peak of each method's dearest step as a multiple of AdamW's, with a column a model."""

    def cell(result: Result, names: Sequence[str]) -> str:
        peak = max(result["ours"][name]["peak"] for name in names)
        return f"{peak / result['ours'][BASE]['peak']:.2f}"

    methods = _PERIODS | {ARMS["counter"].title: ["counter"]}
    rows = [[title, *(cell(x, names) for x in results)] for title, names in methods.items()]
    titles = [f"{x['title']} ({x['parameters'] / 1e6:.1f}M parameters)" for x in results]
    return markdown([f"Peak on the {results[0]['card']}, × AdamW's", *titles], rows)


def collectives(result: Result) -> str:
    found = [(title, Counts(result["ours"][name][part])) for title, name, part in _rows(result)]
    kinds = _COLLECTIVES | {k: k for k in _RARE_COLLECTIVES if any(x[k] for _, x in found)}
    rows = [[title, *(str(counts[kind]) for kind in kinds)] for title, counts in found]
    caption = f"{result['title']}, on eight {result['card']}s under {_LAYOUTS[result['layout']]}."
    return f"{caption}\n\n{markdown(['Step', *kinds.values()], rows)}"


def least_seconds(result: Result, name: str) -> float:
    """Matrix products at the card's full rate, and the other kernels at its full bandwidth."""
    card, counts = CARDS[result["card"]], Counts(result["ours"][name]["outside"])
    arithmetic = counts["operations"] / card.operations_per_second
    return arithmetic + counts["traffic"] / card.bytes_per_second


def bounds(results: Sequence[Result]) -> str:
    """One model's overheads, with a row for each card and batch."""

    def row(result: Result) -> list[str]:
        base = least_seconds(result, BASE)
        means = [sum(least_seconds(result, x) for x in xs) / len(xs) for xs in _PERIODS.values()]
        cells = [f"+{1000 * (mean - base):.2f} ({mean / base:.2f} ×)" for mean in means]
        return [result["card"], f"{result['tokens']:,}", f"{1000 * base:.2f}", *cells]

    rows = map(row, sorted(results, key=lambda x: ([*CARDS].index(x["card"]), x["tokens"])))
    table = markdown(["Card", "Tokens", "AdamW", *_PERIODS], rows)
    return f"{results[0]['title']}: the least milliseconds a step.\n\n{table}"


def tables(saved: Result) -> dict[str, str]:
    alone = [x for x in saved["settings"] if x["layout"] == "one"]
    groups: dict[tuple[str, int], list[Result]] = {}
    # A setting without the plain formulas is there only for the bounds.
    for x in [x for x in alone if x["plain"]] or alone:
        groups.setdefault((x["model"], x["tokens"]), []).append(x)
    whole = [x for x in alone if x["model"] == alone[0]["model"] and len(x["ours"]) == len(ARMS)]
    each_model = [group[0] for group in groups.values() if len(group[0]["ours"]) == len(ARMS)]
    version = f"Compiled by JAX {saved['jax']}."
    return {
        "kernels": "\n\n".join([version, _LEGEND, *map(kernels, groups.values())]),
        "memory": f"{version}\n\n{memory(each_model)}" if each_model else "",
        "bounds": bounds(whole) if whole else "",
        "collectives": "\n\n".join(collectives(x) for x in saved["settings"] if x not in alone),
    }


def published(path: Path = PUBLISHED) -> dict[str, str]:
    if path.exists():
        return tables(json.loads(path.read_text()))
    return dict.fromkeys(["kernels", "memory", "bounds", "collectives"], "No counts are saved.")
