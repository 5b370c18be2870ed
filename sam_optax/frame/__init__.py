"""The frame on which every method is written, the built-in ones and yours.

`method` builds one that takes a second gradient, and `offset_method` one that keeps the loop's
parameters perturbed. You give the formula; the frame adds masks, schedules, `refresh`, named axes,
the checks, and safety from non-finite batches.

An update passes through three files:

1. `_door.py` checks what came in, and applies the options that all methods share, such as `frozen`.
2. `_method.py` applies those of a two-gradient method, such as `start_step` and `monitor`.
3. `_update.py` is the maths, from top to bottom. It checks nothing and reads no option.

To add an option, declare it in `_options.py` and write it as a wrapper. One around the gradient
functions, like `passing_through` in `_gradients.py`, is applied in `_door.py`. One around the
climb or the update, like `_monitor.py`, is applied in `_method.py`, which also decides when to
climb. `momentum_sam` has `_offset_method.py` in place of the last two files.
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
from sam_optax._numerics.arithmetic import add_scaled, divide, scalar_dtype, scale
from sam_optax._params.views import Mask
from sam_optax._state import MethodState, SAMState
from sam_optax.frame._method import method
from sam_optax.frame._offset_method import offset_method
from sam_optax.frame._options import BasicOptions, Options, takes_options
from sam_optax.frame._steering import Radius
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
