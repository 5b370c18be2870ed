import jax
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P

from sam_optax import subbatch
from tests.frame.devices import layouts


@settings(max_examples=100)
@given(total=st.integers(1, 200), fraction=st.floats(1e-3, 1), step=st.integers(0, 2**31 - 1))
def test_it_is_that_share_of_the_same_examples_of_every_array(total, fraction, step):
    index = np.arange(total)
    small = subbatch({"x": np.stack([index, -index], 1), "y": index, "rate": 0.1}, fraction, step)
    assert len(set(small["y"])) == len(small["y"]) == max(1, round(total * fraction))
    np.testing.assert_array_equal(small["x"], np.stack([small["y"], -small["y"]], 1))
    assert small["rate"] == 0.1
    gaps = np.diff([*sorted(small["y"]), total + small["y"].min()])
    assert gaps.max() - gaps.min() <= 1, "A sorted batch must lose no class."


@pytest.mark.parametrize(("total", "count"), [(1, 1), (4, 4), (8, 8), (20, 8), (128, 8), (512, 32)])
def test_auto_is_a_sixteenth_but_eight_examples_at_least(total, count):
    assert len(subbatch(np.arange(total), "auto")) == count


@pytest.mark.parametrize("fraction", [1 / 2, 1 / 16, 0.3])
@pytest.mark.parametrize("period", [1, 2, 16])
def test_every_row_has_its_turn_whatever_the_period_traced_or_not(fraction, period):
    rows, steps = np.arange(32), period * np.arange(640)
    taken = jax.lax.map(lambda t: subbatch(rows, fraction, t), steps)
    np.testing.assert_array_equal(taken, [subbatch(rows, fraction, t) for t in steps])
    turns = np.bincount(np.ravel(taken), minlength=32)
    assert turns.mean() / 2 <= turns.min() <= turns.max() <= 1.5 * turns.mean()


@pytest.mark.parametrize("fraction", [1 / 4, 0.3])
def test_keys_go_with_their_rows(fraction):
    keys = jax.random.split(jax.random.key(0), 16)
    rows, taken = jax.jit(lambda t: subbatch((np.arange(16), keys), fraction, t))(3)
    assert (taken == keys[rows]).all()


@pytest.mark.parametrize("fraction", [0, -0.5, 16, float("nan"), "1/16"])
def test_a_bad_fraction_is_refused(fraction):
    with pytest.raises((TypeError, ValueError), match=r"`fraction`.*at most 1"):
        subbatch(np.ones(4), fraction)


@pytest.mark.parametrize("batch", [(np.ones(4), np.ones(3)), np.ones(0), [1.0, 2.0]])
def test_arrays_without_one_length_are_refused(batch):
    with pytest.raises(ValueError, match="same number of examples"):
        subbatch(batch, 0.5)


@pytest.mark.devices
@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit], ids=str)
@pytest.mark.parametrize(("fraction", "each"), [(1 / 16, 1), (1 / 4, 2), (0.4, 3)])
def test_a_sharded_batch_stays_evenly_split_with_no_communication(kind, fraction, each):
    mesh = layouts.make_mesh(kind, data=4)
    batch = layouts.place(np.arange(64.0).reshape(32, 2), mesh, P("data"))
    with jax.set_mesh(mesh):
        program = jax.jit(lambda x, t: subbatch(x, fraction, t)).lower(batch, 1).compile()
    assert not any(word in program.as_text() for word in (" all-", " collective-"))
    for part, whole in zip(
        program(batch, 1).addressable_shards, batch.addressable_shards, strict=True
    ):
        assert part.data.shape == (each, 2)
        assert set(np.asarray(part.data).flat) <= set(np.asarray(whole.data).flat)
