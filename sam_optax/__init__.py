"""Sharpness-aware minimisation for JAX, as Optax transformations.

The submodules `linen`, `nnx`, `keras` and `analysis` need extras, and are imported on first use.
"""

import importlib
from types import ModuleType

from sam_optax import compression as compression
from sam_optax import frame as frame
from sam_optax._ascents.adaptive import adaptive_ascent
from sam_optax._ascents.dual_norm import dual_norm_ascent, unnormalized_ascent
from sam_optax._ascents.layerwise import layerwise_ascent
from sam_optax._ascents.projected import projected_ascent
from sam_optax._ascents.running_mean import friendly_ascent, smoothed_ascent
from sam_optax._guards import (
    NoMethodWarning,
    PrecisionWarning,
    SAMWarning,
    SetupError,
    SetupWarning,
    SingleBatchWarning,
)
from sam_optax._guards.named_axes import local_params
from sam_optax._methods.asam import asam
from sam_optax._methods.cram import cram
from sam_optax._methods.custom_sam import custom_sam
from sam_optax._methods.friendly_sam import friendly_sam
from sam_optax._methods.gradient_norm_penalty import gradient_norm_penalty
from sam_optax._methods.gsam import gsam
from sam_optax._methods.look_layer_sam import look_layer_sam
from sam_optax._methods.looksam import looksam
from sam_optax._methods.momentum_sam import momentum_sam
from sam_optax._methods.multistep_sam import multistep_sam
from sam_optax._methods.sam import sam
from sam_optax._methods.usam import usam
from sam_optax._methods.vasso import vasso
from sam_optax._params.roles import normalization_mask
from sam_optax._state import (
    LookSAMState,
    MomentumSAMState,
    MonitorState,
    PerturbationState,
    RunningMeanState,
    SAMState,
    SteeringState,
)
from sam_optax._training.check_setup import SetupReport, check_setup
from sam_optax._training.sharpness_aware import sharpness_aware
from sam_optax._training.step import step
from sam_optax._training.subbatch import subbatch
from sam_optax._training.value_and_grad import value_and_grad
from sam_optax.frame._gradients import GradWithAux
from sam_optax.frame._monitor import metrics
from sam_optax.frame._offset_method import eval_params
from sam_optax.frame._perturbation import perturbation
from sam_optax.frame._steering import AutoRadius, report_losses

__version__ = "0.3.0"

__all__ = [
    "AutoRadius",
    "GradWithAux",
    "LookSAMState",
    "MomentumSAMState",
    "MonitorState",
    "NoMethodWarning",
    "PerturbationState",
    "PrecisionWarning",
    "RunningMeanState",
    "SAMState",
    "SAMWarning",
    "SetupError",
    "SetupReport",
    "SetupWarning",
    "SingleBatchWarning",
    "SteeringState",
    "adaptive_ascent",
    "asam",
    "check_setup",
    "cram",
    "custom_sam",
    "dual_norm_ascent",
    "eval_params",
    "friendly_ascent",
    "friendly_sam",
    "gradient_norm_penalty",
    "gsam",
    "layerwise_ascent",
    "local_params",
    "look_layer_sam",
    "looksam",
    "metrics",
    "momentum_sam",
    "multistep_sam",
    "normalization_mask",
    "perturbation",
    "projected_ascent",
    "report_losses",
    "sam",
    "sharpness_aware",
    "smoothed_ascent",
    "step",
    "subbatch",
    "unnormalized_ascent",
    "usam",
    "value_and_grad",
    "vasso",
]


def __getattr__(name: str) -> ModuleType:
    if name in ("analysis", "keras", "linen", "nnx"):
        return importlib.import_module(f"{__name__}.{name}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
