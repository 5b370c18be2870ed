"""Pruning and rounding, as `compress` for `cram` and for the final compression of the model."""

from sam_optax.compression._compressor import Compressor, chain
from sam_optax.compression._pruning import prune, prune_n_m
from sam_optax.compression._rounding import quantize, straight_through
from sam_optax.compression._weights import SparsityReport, sparsity, weight_mask

__all__ = [
    "Compressor",
    "SparsityReport",
    "chain",
    "prune",
    "prune_n_m",
    "quantize",
    "sparsity",
    "straight_through",
    "weight_mask",
]
