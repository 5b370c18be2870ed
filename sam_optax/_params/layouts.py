"""The one table of what each axis of a kernel does.

A layout has a letter for each axis. `o` counts outputs. The layer sums over the others: `i` is its
inputs, `h` attention's heads, and `k` any other, such as a convolution's window.
"""

import itertools
import math
import re
import sys
from collections import defaultdict
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np

from sam_optax._numerics import Tree
from sam_optax._params.roles import full_name, stack_axes
from sam_optax._params.views import Mask

Shapes = dict[str, tuple[int, ...]]
_Several = int | tuple[int, ...] | None
Channels = _Several | Callable[[str, tuple[int, ...]], _Several]
# These may have several axes, but are added to a layer's result.
ADDED = r"(bias|cls_token)[^/]*$"
_NORM = r"(?i)(^|/)(scale|gamma|(\w*norm|ln)\w*/(weight|w))(/0)?$"
SAY_STACKED = (
    "If an array holds many layers or experts, pass `stacked=`, with True on it if they are on its"
    " first axis, or 1 if on its second, as in MaxText."
)


class Layout(NamedTuple):
    """`shape` and `letters` are those of one layer, even if the leaf is a stack."""

    name: str
    shape: tuple[int, ...]
    letters: str | None  # None if they are not known.
    stack_axis: int | None
    seems_stacked: bool  # Although there is no `stacked`.

    def axes(self, wanted: str) -> tuple[int, ...]:
        return tuple(axis for axis, letter in enumerate(self.letters or "") if letter in wanted)


class KernelName(str):
    """A key of the parameters, from an adapter that could ask the layer itself for its layout."""

    letters: str


def _beside(name: str, layers: str, shapes: Shapes, leaf: str = "", rank: int = 3) -> tuple:
    """The shape of a kernel, or of another `leaf`, in one of the `layers` next to this one."""
    parent, leaf = name.split("/")[:-2], leaf or name.rpartition("/")[2]
    found = (shapes.get("/".join([*parent, layer, leaf]), ()) for layer in layers.split())
    return next((shape for shape in found if len(shape) == rank), ())


def _into_heads(name: str, shapes: Shapes) -> str:
    """The way out has the number of heads first. The query has it second, or first in Gemma."""
    query = _beside(name, "query q_proj", shapes)
    out = _beside(name, "out attention_output o_proj", shapes)
    if not (query and out):
        return ""
    fitting = [x for x, heads in zip(("oio", "ioo"), query, strict=False) if heads == out[0]]
    if _beside(name, "attention_output", shapes):  # Keras stacks no layers.
        return " ".join(fitting)
    # A stack of matrices has just the shapes of Gemma's heads, but no vector for a bias.
    is_one_layer = _beside(name, "out o_proj", shapes, "bias", 1)
    return fitting[-1] if fitting == ["ioo"] or (fitting and is_one_layer) else ""


def _out_of_heads(name: str, shapes: Shapes) -> str:
    return "hio" if _into_heads(name, shapes) else ""


def _gpt(name: str, shapes: Shapes) -> str:
    """Ports of GPT-2 share its names but not its order of axes. These two layers always widen."""
    for other, shape in shapes.items():
        if len(shape) == 2 and re.search(r"(^|/)c_(attn|fc)/(weight|kernel)$", other):
            return "io" if shape[1] > shape[0] else "oi"
    return "io oi"


def _any_order(name: str, shapes: Shapes) -> str:
    orders = map("".join, itertools.product("io", repeat=len(shapes[name])))
    return " ".join(x.replace("i", "k", x.count("i") - 1) for x in orders if len(set(x)) == 2)


def _before_a_norm(name: str, shapes: Shapes) -> str:
    """A convolution of any name has no bias if a norm follows. Transposed ones like even sides."""
    *window, _, outputs = shapes[name]
    is_window = len(window) > 1 and len(set(window)) == 1 and window[0] % 2
    has_norm = (x == (outputs,) and re.search(_NORM, other) for other, x in shapes.items())
    return "k*io" if is_window and any(has_norm) else ""


_TRANSPOSED = r"transpose|deconv|(?<![a-z])(up_?sampl|(up|t|trans)_?conv)|conv_?t(rans)?(?![a-z])"
# A name, and the layouts that it may have, with `*` for any number of `k`. The first row counts
# that has a layout which fits the kernel's rank and its bias. If several fit, it is not known.
_TABLE: tuple[tuple[str, str | Callable[[str, Shapes], str]], ...] = (
    (r"(^|/)c_(attn|proj|fc)/(weight|kernel)$", _gpt),
    (r"(^|/)Einsum_\d+/kernel$", _any_order),
    # PyTorch swaps the axes of a transposed convolution, whatever its name.
    (r"(^|/)weight$|_weight$|weight_[ih]h", "oi oik* iok*"),
    (r"(^|/)weight$", "io"),
    # An embedding has a row for each token, as when it gives the logits too.
    (r"(^|/|input_)embeddings?$", "oi"),
    (rf"(^|/|_)pos(itions?|_?emb[^/]*)?$|{ADDED}", "*io"),
    # Attention in Flax, Keras and Tunix.
    (r"(^|/)(query|key|value|[qkv]_proj)/(kernel|w)$", _into_heads),
    (r"(^|/)(out|attention_output|o_proj)/(kernel|w)$", _out_of_heads),
    (r"(^|/)(q|k|kv|qkv)_einsum/w$", "oio ooio"),
    (r"(^|/)attn_vec_einsum/w$", "hio"),
    # Convolutions. Haiku swaps the axes of a transposed one, and Flax does if it is told.
    (r"(depthwise|dwconv|_dw_)(?!.*pointwise)[^/]*(/[^/]*)?$", "k*oo"),
    (r"conv\d_d_transpose[^/]*/w$", "k*oi"),
    (rf"(?i)(({_TRANSPOSED})[^/]*|(^|/)ups?_?\d*)(/\d+)*/kernel$", "k*io k*oi"),
    (r"(?i)conv(?!er|local)[^/]*(/\d+)*/(recurrent_)?kernel$|pointwise_kernel$", "k*io"),
    (r"(^|/)conv\d_d(_\d+)?/w$", "k*io"),
    (r"(^|/)kernel$", _before_a_norm),
    # Any other layer. Only a bias tells the outputs of a kernel with more than two axes.
    (r"(kernel|(^|/)w|lora_(kernel_|embeddings_)?[ab]|reverse_embeddings)$", "io"),
    (r"(^|/)kernel$", "k*io *ioo *iooo o*io oioo"),
    (r"(^|/)kernel$", "*oi"),
    (r"(^|/)w$", "k*io k*oi"),
)


def layouts(params: Tree, stacked: Mask = None) -> list[Layout]:
    leaves = zip(jax.tree.leaves_with_path(params), stack_axes(stacked, params), strict=True)
    found = [
        (path, full_name(path), tuple(n for i, n in enumerate(np.shape(w)) if i != axis), axis)
        for (path, w), axis in leaves
    ]
    shapes = {name: shape for _, name, shape, _ in found}
    stacks = _seeming_stacks(shapes) if stacked is None else set()
    of_equinox = _equinox_convolutions(params)

    def layout(path: Any, name: str, shape: tuple[int, ...], axis: int | None) -> Layout:
        if told := _told_by_keras(path) or of_equinox.get(name):
            fits = len(told := _spelt(told, len(shape))) == len(shape)
            return Layout(name, shape, told if fits else None, axis, not fits)
        letters = _looked_up(name, shapes, name in stacks) if len(shape) > 1 else "i" * len(shape)
        return Layout(name, shape, letters, axis, name in stacks)

    return [layout(*leaf) for leaf in found]


def _told_by_keras(path: Any) -> str | None:
    key = getattr(path[-1], "key", None) if path else None
    if isinstance(key, KernelName):
        return key.letters
    # A whole path as one key, since a Flax layer of this name may have either order.
    return "*oi" if re.search(r"conv\dd_transpose(_\d+)?/kernel$", str(key)) else None


def _equinox_convolutions(params: Tree) -> dict[str, str]:
    """Equinox keeps its layers in the tree. A transposed one has the axes of a plain one."""
    nn = sys.modules.get("equinox.nn")
    kinds = (nn.Conv, nn.ConvTranspose) if nn else ()
    weight = jax.tree_util.GetAttrKey("weight")
    return {
        full_name((*path, weight)): "oi" + "k" * x.num_spatial_dims
        for path, x in jax.tree.leaves_with_path(params, lambda x: isinstance(x, kinds))
        if isinstance(x, kinds)
    }


def _seeming_stacks(shapes: Shapes) -> set[str]:
    """The leaves of blocks that share one axis, which even a norm or a bias has beside its own."""
    blocks = defaultdict(list)
    for name in filter(shapes.get, shapes):  # Equinox has functions among its leaves.
        for depth in range(name.count("/") + 1):
            blocks["/".join(name.split("/")[:depth])].append(name)

    def is_stack(block: str, names: list[str], axis: int, vectors: str) -> bool:
        if len({shapes[x][axis : axis + 1] for x in names}) > 1:
            return False
        wide = (x for x in names if len(shapes[x]) == 2 and min(shapes[x]) > 1)
        is_named = re.search(r"(^|/)(Scan|Vmap)[A-Z]\w*$", block)  # As Linen names one.
        shows = is_named or any(re.search(vectors, x) for x in wide)
        return bool(shows) and any(len(shapes[x]) > 2 for x in names)

    # Attention's biases have a second axis anyway.
    signs = (0, rf"{_NORM}|(^|/)(bias|b)(/0)?$"), (1, _NORM)
    stacks = (x for block, x in blocks.items() if any(is_stack(block, x, *sign) for sign in signs))
    return set().union(*stacks)


def _spelt(letters: str, rank: int) -> str:
    return letters.replace("*", "k" * (rank + 1 - len(letters)))


def _looked_up(name: str, shapes: Shapes, needs_bias: bool) -> str | None:
    layer, slash, leaf = name.rpartition("/")
    bias_name = {"kernel": "bias", "weight": "bias", "w": "b"}.get(leaf)
    shape, bias = shapes[name], shapes.get(f"{layer}{slash}{bias_name}")
    if not all(shape) or (needs_bias and not bias):
        return None
    for pattern, row in _TABLE:
        if re.search(pattern, name):
            options = (row if isinstance(row, str) else row(name, shapes)).split()
            if fitting := _fitting([_spelt(x, len(shape)) for x in options], shape, bias):
                return fitting[0] if len(fitting) == 1 else None
    return None


def _fitting(options: list[str], shape: tuple[int, ...], bias: tuple[int, ...] | None) -> list[str]:
    outputs = {
        letters: tuple(size for size, x in zip(shape, letters, strict=True) if x == "o")
        for letters in options
        if len(letters) == len(shape)
    }
    if not bias:
        return list(outputs)

    def fits_loosely(letters: str, found: tuple[int, ...]) -> bool:
        if "i" not in letters:  # A depthwise layer flattens its bias.
            return math.prod(found) == math.prod(bias)
        is_gru = len(shape) == 2 and found == bias[-1:]  # Keras's has two rows.
        return is_gru or [n for n in found if n > 1] == [n for n in bias if n > 1]

    exact = [letters for letters, found in outputs.items() if found == bias]
    return exact or [letters for letters, found in outputs.items() if fits_loosely(letters, found)]


def _as_given(layout: Layout, keyword: str, given: Channels) -> Layout:
    axes, rank = given(layout.name, layout.shape) if callable(given) else given, len(layout.shape)
    if axes is None:
        return layout
    listed: Any = axes if keyword != "axis" and isinstance(axes, tuple) else (axes,)
    if not all(type(axis) is int and -rank <= axis < rank for axis in listed):
        raise ValueError(
            f"`{keyword}` must be an axis of {layout.name}, whose shape is {layout.shape}, but is"
            f" {axes!r}. It may be a function: `{keyword}=lambda name, shape: 0`."
        )
    letters = ["k"] * rank
    for axis in listed:
        letters[axis] = "i" if keyword == "axis" else "o"
    return layout._replace(letters="".join(letters))


def with_axes(found: list[Layout], keyword: str, given: Channels) -> list[Layout]:
    """With the user's `axis` of inputs, or axes of outputs, which are asked for where unknown."""
    found = [_as_given(layout, keyword, given) for layout in found]
    if unknown := [layout for layout in found if layout.letters is None]:
        side, example = ("inputs", -2) if keyword == "axis" else ("outputs", -1)
        # A plain number would override the leaves that are known too.
        function = f"lambda name, shape: {example} if name == {unknown[0].name!r} else None"
        layer = "`x @ w`"
        if unknown[0].name.endswith("weight") and len(unknown[0].shape) > 2:
            layer = "PyTorch's convolutions, unless they are transposed,"
            function = f"lambda name, shape: {int(keyword == 'axis')} if len(shape) > 2 else None"
        raise ValueError(
            f"The axes of {listing(unknown)} are not known from names and shapes. {SAY_STACKED}"
            f" Otherwise say where a layer's {side} are. For {layer} that is"
            f" `{keyword}={function}`."
        )
    return found


def listing(found: list[Layout]) -> str:
    names = ", ".join(f"{layout.name} {layout.shape}" for layout in found[:3])
    return names + f" and {len(found) - 3} more" * (len(found) > 3)
