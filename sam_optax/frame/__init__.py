"""The frame on which every method is written, the built-in ones and yours.

`method` builds one that takes a second gradient, and `offset_method` one that keeps the loop's
parameters perturbed. You give the formula; the frame adds masks, schedules, `refresh`, named axes,
the checks, and safety from non-finite batches.

To read it, start at `_update.py`, which is one update from top to bottom. `_method.py` makes a
transformation of that, and wraps each option around it:

- `_frozen.py`, `_through.py` and `_shards.py` wrap the functions that give the gradients;
- `_monitor.py` wraps the update's branches, to measure them and to steer by `_auto_radius.py`,
  towards an angle that `_held_out.py` may set.

To add an option, declare it in `_options.py`, write it as a wrapper of either kind in a file of its
own, and apply it under "The options" in `_method.py`. `momentum_sam` takes no second gradient, and
has its own update in `_offset_method.py`: an option in `BasicOptions` must be applied there too.
"""

from sam_optax._guards.arguments import (
    Scalar,
    ScalarOrSchedule,
    check_function,
    check_integer,
    check_number,
    check_schedulable,
)
from sam_optax._numerics import Tree
from sam_optax._numerics.arithmetic import add_scaled, divide, scale
from sam_optax._numerics.dtypes import scalar_dtype
from sam_optax._params.masks import Mask
from sam_optax._state import MethodState, SAMState
from sam_optax.frame._auto_radius import Radius
from sam_optax.frame._method import method
from sam_optax.frame._offset_method import offset_method
from sam_optax.frame._options import BasicOptions, Options, takes_options
from sam_optax.frame._step import Step

__all__ = [
    "BasicOptions",
    "Mask",
    "MethodState",
    "Options",
    "Radius",
    "SAMState",
    "Scalar",
    "ScalarOrSchedule",
    "Step",
    "Tree",
    "add_scaled",
    "check_function",
    "check_integer",
    "check_number",
    "check_schedulable",
    "divide",
    "method",
    "offset_method",
    "scalar_dtype",
    "scale",
    "takes_options",
]
