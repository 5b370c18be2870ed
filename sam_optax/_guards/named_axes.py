"""Errors for `axis_name` and `param_axes` that do not fit the enclosing maps."""

from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import jax

from sam_optax._guards import SetupError
from sam_optax._numerics import Tree, axis_size, named_device_axes, varying_axes
from sam_optax._numerics.mesh_axes import Axes, AxisName, as_local, is_tracked, varying_anywhere
from sam_optax._params.views import floats


class NamedAxes(NamedTuple):
    """What the enclosing `pmap`, `shard_map` and `vmap` mean for an update. Usually nothing."""

    batch: Axes = ()  # The method averages over these.
    params: Axes = ()  # These split the parameters.
    unaveraged: Axes = ()  # Axes of devices over which the user must average, if anyone does.
    are_typed: bool = False  # Whether types may say which values differ between the shards.


def find_axes(
    axis_name: AxisName, step_axes: AxisName, param_axes: AxisName, params: Tree
) -> NamedAxes:
    """`axis_name` is the method's, and `step_axes` that which a `step` was given."""
    devices = named_device_axes()
    are_typed = bool(jax.sharding.get_abstract_mesh().manual_axes)
    if all(x is None for x in (axis_name, step_axes, param_axes)) and not (devices or are_typed):
        return NamedAxes()
    batch = bound_axes(axis_name)
    if step_axes is not None and set(jax.tree.leaves(step_axes)) != set(batch):
        raise ValueError(
            f"The step runs with `axis_name={step_axes!r}`, but the method was built with"
            f" {axis_name!r}. Give it to the method too: `sam_optax.sam(rho,"
            f" axis_name={step_axes!r})`."
        )
    split = resolve_param_axes(param_axes, params, batch)
    # Any `axis_name` says who averages, and so does an ensemble's `param_axes=()`.
    is_settled = axis_name is not None or (param_axes is not None and not split)
    unaveraged = () if is_settled else tuple(axis for axis in devices if axis not in split)
    return NamedAxes(batch, split, unaveraged, are_typed)


def bound_axes(names: AxisName, argument: str = "axis_name") -> Axes:
    """`names` as a tuple, each checked to be an axis of an enclosing map."""
    if names is None:
        return ()
    axes = tuple(names) if isinstance(names, tuple | list) else (names,)
    for axis in axes:
        if not axis_size(axis):
            raise ValueError(
                f"`{argument}={names!r}`: no enclosing pmap, shard_map or vmap has an axis named"
                f" {axis!r}. Use that map's name for the axis; under plain `jit` leave"
                f" `{argument}` out, since the gradient there is already the whole batch's."
            )
    mesh = jax.sharding.get_abstract_mesh()
    if set(axes) - set(mesh.axis_names) and any(map(is_tracked, mesh.manual_axes)):
        # JAX's own error for this is a bare AssertionError.
        raise ValueError(
            f"`{argument}={names!r}` names a vmap's axis inside a shard_map, where JAX cannot type"
            " a mean over it. Use the vmap alone, under `jit` with a sharded batch, or give the"
            " shard_map `check_vma=False`."
        )
    return axes


def resolve_param_axes(param_axes: AxisName, params: Tree, batch_axes: Axes = ()) -> Axes:
    """The axes that split one model's parameters: as given, or else read from their types."""
    if param_axes is None:
        axes = tuple(sorted(varying_anywhere(floats(params)), key=str))
    else:
        axes = bound_axes(param_axes, "param_axes")
    # A copy on each shard and a slice on each have the same type, and slices must not be averaged.
    for axis in set(axes) & set(batch_axes):
        raise SetupError(
            f"`params` differ over the axis {axis!r}, but with `axis_name` each shard must hold"
            " the same ones. Pass the replicated parameters, not the result of `local_params`."
            " If each shard holds an equal copy, say so with `param_axes=()`. If each holds a"
            " slice (FSDP), leave `axis_name` out."
        )
    return axes


def on_vmap(trees: tuple[Tree, ...], report: Callable[..., None]) -> None:
    """Tells `report` which trees each enclosing `vmap` maps. It compiles to nothing."""

    @jax.custom_batching.custom_vmap
    def identity(*leaves: list[jax.Array]) -> list[jax.Array]:
        return leaves[0]

    @identity.def_vmap
    def rule(size: int, is_mapped: Any, *leaves: list[jax.Array]) -> Any:
        report(*map(any, is_mapped))
        return identity(*leaves), is_mapped[0]  # There may be another further out.

    identity(*jax.lax.stop_gradient([jax.tree.leaves(tree) for tree in trees]))


def _check_mapped(leaves: list[jax.Array], axis: Hashable, error: Exception) -> None:
    """Raises if `axis` is a `vmap`'s and it maps none of `leaves`."""

    def report(is_our_axis: bool, leaves_are_mapped: bool) -> None:
        if is_our_axis and not leaves_are_mapped:
            raise error

    on_vmap((jax.lax.axis_index(axis), leaves), report)


def check_local(view: Tree, batch_axes: Axes, what: str) -> None:
    """Refuses a value already reduced over the batch axes, wherever JAX lets that be seen."""
    leaves = jax.tree.leaves(view)
    for axis in batch_axes if leaves else ():
        error = ValueError(
            f"{what} is already summed or averaged over the axis {axis!r}, but with `axis_name` it"
            " must be each shard's own. Remove any psum or pmean. Under shard_map JAX also sums"
            " the gradient of replicated parameters by itself, so differentiate at"
            f" `sam_optax.local_params(params, {axis!r})`. For SAM on the whole batch, leave"
            " `axis_name` out."
        )
        if not is_tracked(axis):
            _check_mapped(leaves, axis, error)
        elif any(axis not in varying_axes(x) for x in leaves):
            raise error


def check_state_stays_shared(new_state: Tree, state: Tree, params: Tree) -> None:
    """Refuses to let local gradients into a state that the shards are meant to share."""
    for axis in varying_anywhere(new_state) - varying_anywhere((state, params)):
        raise ValueError(
            f"The gradients differ over the axis {axis!r}, so the state would too. Give the method"
            f" `axis_name={axis!r}`, or else average the loss over that axis with `jax.lax.pmean`."
        )


def local_params(params: Tree, axis_name: AxisName) -> Tree:
    """The parameters as each shard's own copy, for taking a local gradient.

    Under `jax.shard_map`, the gradient with respect to replicated parameters comes back summed over
    the shards. The gradient at `local_params(params, axis_name)` does not, which is what a method
    with `axis_name=` needs. The values do not change and nothing is communicated; under `pmap` and
    `vmap` this does nothing at all.

    Args:
        params: The replicated parameters. Pass these, not the result, to `update`.
        axis_name: The data-parallel axis, or a tuple of them.

    Returns:
        The same values, typed as varying over `axis_name`.

    Example:
        >>> import jax, jax.numpy as jnp, sam_optax
        >>> def local_gradient(w, x):
        ...     return jax.grad(lambda w: w * x)(sam_optax.local_params(w, "batch"))
        >>> jax.vmap(local_gradient, (None, 0), axis_name="batch")(1.0, jnp.arange(2.0)).tolist()
        [0.0, 1.0]
    """
    return as_local(params, bound_axes(axis_name))
