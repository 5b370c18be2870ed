"""What a model really does with its kernels, read from its program, and checks against that."""

import jax
import numpy as np
from jax.extend import core

from sam_optax import compression
from tests import reference


def summed_axes(forward, params):
    """For each leaf, the axes that a product or a convolution sums over, with its inputs last."""
    program, found = jax.make_jaxpr(forward)(params).jaxpr, {}

    def follow(program, given):
        """Each variable that is a leaf in disguise has that leaf's number and its order of axes."""
        known = {x: leaf for x, leaf in zip(program.invars, given, strict=True) if leaf}

        def leaves(atoms):
            return [known.get(x) if isinstance(x, core.Var) else None for x in atoms]

        for equation in program.eqns:
            name, options, operands = equation.primitive.name, equation.params, equation.invars
            inputs, results = leaves(operands), []
            if not any(inputs):
                continue
            if inner := [x for x in options.values() if hasattr(x, "eqns")]:
                results = follow(getattr(inner[0], "jaxpr", inner[0]), inputs)
            elif name == "transpose":
                results = [(inputs[0][0], [inputs[0][1][i] for i in options["permutation"]])]
            elif name in ("convert_element_type", "rev", "copy", "sharding_constraint"):
                results = inputs
            elif name == "dot_general":
                for leaf, axes in zip(inputs, options["dimension_numbers"][0], strict=True):
                    if leaf:
                        found[leaf[0]] = tuple(sorted(leaf[1][i] for i in axes))
            elif name == "conv_general_dilated":
                _, channels, *window = options["dimension_numbers"].rhs_spec
                found[inputs[1][0]] = tuple(inputs[1][1][i] for i in (*window, channels))
            known.update(zip(equation.outvars, results, strict=False))
        return leaves(program.outvars)

    follow(program, [(i, range(x.aval.ndim)) for i, x in enumerate(program.invars)])
    return found


def by_output(w, summed):
    """A row for each output channel, in float64."""
    w = np.moveaxis(np.asarray(w, np.float64), summed, range(-len(summed), 0))
    return w.reshape(-1, np.prod(w.shape[-len(summed) :]))


def check_compressors(compressed, params, summed, group_size=8):
    """`compressed(compressor)` gives the leaves of `params` after that compressor."""
    pruned, by_channel, by_group = (
        jax.tree.leaves(compressed(compressor))
        for compressor in (
            compression.prune_n_m(),
            compression.quantize(2),
            compression.quantize(4, group_size=group_size),
        )
    )
    leaves = jax.tree.leaves_with_path(params)
    assert summed
    for i, axes in summed.items():
        name, w = jax.tree_util.keystr(leaves[i][0]), by_output(leaves[i][1], axes)
        fours = w.reshape(-1, 4)
        kept = np.where(abs(fours) >= np.sort(abs(fours))[:, 2:3], fours, 0)
        for found, expected in [
            (pruned, kept),
            (by_channel, reference.rounded(w, 2, 1)),
            (by_group, reference.rounded(w.reshape(-1, group_size), 4, 1)),
        ]:
            result = by_output(found[i], axes).ravel()
            np.testing.assert_allclose(result, expected.ravel(), atol=1e-6, err_msg=name)
