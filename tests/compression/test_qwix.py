"""Qwix's quantiser as `compress`, and as a second opinion on ours."""

import jax
import numpy as np
import pytest

import sam_optax
from sam_optax import compression
from tests import reference
from tests.family import RHO, Method, assert_follows, like
from tests.problem import KERNEL

qwix = pytest.importorskip("qwix")


def rounded(w):
    # Qwix puts the largest weight half a step past the last one, unless it is told otherwise.
    kept = qwix.quantize(w, "int4", channelwise_axes=[1], calibration_method=f"absmax,{7.5 / 7}")
    return qwix.dequantize(kept)


def test_its_grid_can_be_ours():
    w = jax.random.normal(jax.random.key(0), (64, 16))
    np.testing.assert_allclose(compression.quantize(4)(w), rounded(w), atol=1e-6)


def test_cram_trains_through_it():
    def expected(x, t):
        x = x.copy()
        x[KERNEL] = reference.rounded(x[KERNEL].reshape(8, 4), 4, axis=0).ravel()
        return x, 1.0

    options = {"compress": compression.straight_through(rounded)}
    method = Method("qwix", sam_optax.cram, options, like(reference.cram, compress=expected))
    assert_follows(method.train(method.optimizer())[0], method.expected(rho=RHO))
