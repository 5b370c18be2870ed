"""Pruning and rounding, as `compress` for `cram` and for the final compression of the model."""

from sam_optax.compression._compressor import Compressor, chain, straight_through
from sam_optax.compression._n_m import prune_n_m
from sam_optax.compression._pruning import prune
from sam_optax.compression._report import SparsityReport, sparsity
from sam_optax.compression._rounding import quantize
from sam_optax.compression._weights import weight_mask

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
