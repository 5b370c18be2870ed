"""The rows of the two tables. On a CPU, every setting is chosen on validation images."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from typing import Any, NamedTuple

from benchmarks.cifar.runs import TUNING_SEED
from benchmarks.cifar.train import SMALL, Settings

# Rates and weight decays, from the published pair on.
GRID = [(0.5, 5e-4), (0.5, 2e-3), (0.03, 8e-3), *((0.125, x) for x in (2e-3, 4e-3, 8e-3, 1.6e-2))]
# Weight decays and radii. Both regularise, so more of one goes with less of the other.
SAM_GRID = [(2e-3, 0.1), (2e-3, 0.4), (4e-3, 0.2), (8e-3, 0.1)]
RADII = {"momentum_sam": (0.3, 1.0, 3.0), "asam": (0.5, 1.0)}
DEFAULT_RADIUS = 0.05

Result = Callable[[Settings], dict[str, Any]]


class Arm(NamedTuple):
    """`weights` is "last", or the decay of a moving average."""

    title: str
    settings: Settings
    weights: str = "last"


def small_arms(result: Result) -> Iterator[Arm]:
    """Tunes each arm when it is asked for. Every method takes the rate of tuned SGD."""

    def best(title: str, trials: Iterable[Settings], averaged: bool = False) -> Arm:
        accuracies = {
            Arm(title, trial, weights): scores["accuracy"]
            for trial in trials
            for weights, scores in result(replace(trial, seed=TUNING_SEED))["validation"].items()
            if (weights != "last") == averaged
        }
        return max(accuracies, key=accuracies.__getitem__)

    def at_each_radius(method: str) -> list[Settings]:
        return [replace(sam.settings, method=method, rho=rho) for rho in RADII[method]]

    grid = [replace(SMALL, method="sgd", rate=rate, weight_decay=decay) for rate, decay in GRID]
    yield (tuned := best("SGD, tuned", grid))
    sgd = tuned.settings
    sam_grid = [replace(sgd, method="sam", weight_decay=x, rho=rho) for x, rho in SAM_GRID]
    yield (sam := best("SAM", sam_grid))
    yield best("SGD, averaged", grid, averaged=True)
    yield best("SAM, averaged", sam_grid, averaged=True)
    longer = replace(sgd, epochs=2 * sgd.epochs)
    decays = sgd.weight_decay, sgd.weight_decay / 2
    yield best("SGD, twice the epochs", [replace(longer, weight_decay=x) for x in decays])
    look = replace(sam.settings, method="looksam")
    yield best("LookSAM", [replace(look, alpha=alpha) for alpha in (None, 0.1, 0.3)])
    yield best("Momentum-SAM", at_each_radius("momentum_sam"))
    yield best("ASAM", at_each_radius("asam"))
    default = replace(sgd, method="looksam", rho=DEFAULT_RADIUS)
    yield Arm("`looksam()`", replace(default, alpha=None))
    yield Arm("`looksam(alpha=0.3)`", replace(default, alpha=0.3))
    yield Arm("The recommended call", replace(sgd, method="recommended"))
    yield Arm('`sam("auto")`, cheap ascent', replace(sgd, method="auto"))


def wide_arms(model: str) -> list[Arm]:
    """At the published settings, the most telling first."""
    titles = {
        "sgd": "SGD",
        "sam": "SAM",
        "looksam": "LookSAM",
        "recommended": "The recommended call",
        "momentum_sam": "Momentum-SAM",
        "asam": "ASAM",
    }
    return [Arm(title, Settings(model, method)) for method, title in titles.items()]
