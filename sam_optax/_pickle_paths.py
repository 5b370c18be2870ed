"""A pickle names each class's module, so these paths are part of the state's format."""

import sys

from sam_optax._ascents.running_mean import RunningMeanState
from sam_optax._methods.looksam import LookSAMState
from sam_optax._methods.momentum_sam import MomentumSAMState
from sam_optax.frame import MethodState, SAMState
from sam_optax.frame._auto_radius import SteeringState
from sam_optax.frame._held_out import HeldOutState
from sam_optax.frame._metrics import MonitorState

_PATHS = {
    HeldOutState: "sam_optax._held_out",
    LookSAMState: "sam_optax._looksam",
    MethodState: "sam_optax.frame",
    MomentumSAMState: "sam_optax._momentum_sam",
    MonitorState: "sam_optax",
    SteeringState: "sam_optax",
    RunningMeanState: "sam_optax._averaged_ascent",
    SAMState: "sam_optax._sam",
}


def keep_pickle_paths() -> None:
    """Makes each class read and write pickles under its path, wherever it is defined."""
    for state_type, path in _PATHS.items():
        sys.modules.setdefault(path, sys.modules[state_type.__module__])
        state_type.__module__ = path
