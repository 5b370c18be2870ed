"""Saving and restoring, and the state's fields as a format that must keep opening."""

import functools
import pickle
import pickletools
import re
from pathlib import Path

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest
from flax import serialization
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

import sam_optax
from sam_optax._state import HeldOutState
from tests import problem, reference
from tests.family import BY_NAME, METHODS, RHO, assert_follows, each, every_method
from tests.fixtures import FOLDER, ORBAX, PERTURBATION, SAVED_AT, fixture_path, fresh

LOOKSAM = BY_NAME["looksam"]


@functools.cache
def compiled(name):
    tx = BY_NAME[name].optimizer()
    return tx, jax.jit(problem.make_step(tx))


def resume(step, checkpoint, start):
    """The checkpoint given, and that after each further step."""
    history = [checkpoint]
    for t in range(start, problem.STEPS):
        params, state = step(history[-1]["params"], history[-1]["opt_state"], problem.batch(t))
        history.append({"params": params, "opt_state": state})
    return history


def path_of(method, history):
    return np.array([problem.flat(method.weights(c["opt_state"], c["params"])) for c in history])


def through_flax(checkpoint, target, folder):
    return serialization.from_bytes(target, serialization.to_bytes(checkpoint))


def through_orbax(checkpoint, target, folder):
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(folder / "run", checkpoint)
        checkpointer.wait_until_finished()
        return checkpointer.restore(folder / "run", target)


def assert_identical(got, expected):
    chex.assert_trees_all_equal_shapes_and_dtypes(got, expected)
    assert problem.flat(got).tobytes() == problem.flat(expected).tobytes()


def assert_continues(method, history):
    if method.steers:  # Its rule may change between releases, but its radius must not jump.
        saved, later = (checkpoint["opt_state"][0] for checkpoint in history[:2])
        assert later.radius == saved.ascent_state.steering.next_radius > 0
    else:
        assert_follows(path_of(method, history), method.expected()[SAVED_AT - 1 :])


@every_method
def test_a_kept_fixture_opens_and_continues_along_the_reference(method):
    assert fixture_path(method).exists(), "Add it with `python -m tests.fixtures`."
    tx, step = compiled(method.name)
    data = fixture_path(method).read_bytes()
    # `from_bytes` alone would pass over a saved entry that the target has lost.
    chex.assert_trees_all_equal_shapes_and_dtypes(
        serialization.msgpack_restore(data), serialization.to_state_dict(fresh(tx))
    )
    history = resume(step, serialization.from_bytes(fresh(tx), data), SAVED_AT)
    assert_continues(method, history)
    if not method.steers:
        # Fields that the trajectory does not depend on have kept their meaning too.
        today = resume(step, fresh(tx), 0)[SAVED_AT]
        np.testing.assert_allclose(problem.flat(history[0]), problem.flat(today), atol=2e-5)


def test_the_kept_orbax_fixture_opens_and_continues_along_the_reference():
    tx, step = compiled("looksam")
    with ocp.StandardCheckpointer() as checkpointer:
        checkpoint = checkpointer.restore(ORBAX.resolve(), jax.device_get(fresh(tx)))
    history = resume(step, checkpoint, SAVED_AT)
    assert_follows(path_of(LOOKSAM, history), LOOKSAM.expected()[SAVED_AT - 1 :])


def our_names_in(data):
    strings = {x for _, x, _ in pickletools.genops(data) if isinstance(x, str)}
    return {x for x in strings if x.startswith("sam_optax")}


@each(METHODS)
def test_a_kept_pickle_opens_whole_and_is_what_is_written_today(method):
    data, start = fixture_path(method, "pickle").read_bytes(), fresh(method.optimizer())
    saved = pickle.loads(data)
    expected = serialization.from_bytes(start, fixture_path(method).read_bytes())
    chex.assert_trees_all_equal_shapes_and_dtypes(saved, expected)
    np.testing.assert_allclose(problem.flat(saved), problem.flat(expected), atol=2e-5)
    assert our_names_in(pickle.dumps(start)) == our_names_in(data)


@every_method
def test_a_kept_pickle_continues_along_the_reference(method):
    saved = pickle.loads(fixture_path(method, "pickle").read_bytes())
    history = resume(compiled(method.name)[1], saved, SAVED_AT)
    assert_continues(method, history)


def test_the_kept_pickle_of_a_perturbation_opens():
    state = pickle.loads(PERTURBATION.read_bytes())
    assert type(state) is sam_optax.PerturbationState
    assert (state.step, state.radius) == (1, np.float32(0.2))
    assert our_names_in(pickle.dumps(state)) == our_names_in(PERTURBATION.read_bytes())


def test_no_fixture_has_lost_its_method():
    assert set(FOLDER.glob("*.msgpack")) <= set(map(fixture_path, METHODS))


def test_the_documented_format_lists_every_field_in_order():
    page = (Path(__file__).parents[2] / "docs/guides/checkpoints.md").read_text(encoding="utf-8")
    documented = {
        name: tuple(re.findall(r"`(\w+)`", fields))
        for name, fields in re.findall(r"^\| `(\w+State)` \|.*\|(.*)\|$", page, re.MULTILINE)
    }
    states = [name for name in sam_optax.__all__ if name.endswith("State")]
    assert documented.pop("HeldOutState") == HeldOutState._fields  # Saved, but not exported.
    assert documented == {name: getattr(sam_optax, name)._fields for name in states}


@every_method
def test_flax_serialization_continues_bit_for_bit_from_every_step(method):
    tx, step = compiled(method.name)
    history = resume(step, fresh(tx), 0)
    for t in range(problem.STEPS):
        restored = through_flax(history[t], fresh(tx), None)
        assert_identical(resume(step, restored, t)[-1], history[-1])


@every_method
def test_orbax_continues_bit_for_bit_from_every_phase(method, tmp_path):
    tx, step = compiled(method.name)
    history = resume(step, fresh(tx), 0)
    phases = range(method.options["k"] + 1) if "k" in method.options else [SAVED_AT]
    target = jax.device_get([fresh(tx) for _ in phases])
    restored = through_orbax([history[t] for t in phases], target, tmp_path)
    for t, checkpoint in zip(phases, restored, strict=True):
        assert_identical(resume(step, checkpoint, t)[-1], history[-1])


@pytest.mark.parametrize("through", [through_flax, through_orbax])
def test_bfloat16_masked_and_injected_state_survives(through, tmp_path):
    tx = LOOKSAM.optimizer(
        inject=True,
        g_v_dtype="bfloat16",
        ascent=sam_optax.smoothed_ascent(0.4),
        mask=sam_optax.normalization_mask,
    )
    step = jax.jit(problem.make_step(tx))
    history = resume(step, fresh(tx), 0)
    restored = through(history[SAVED_AT], jax.device_get(fresh(tx)), tmp_path)
    assert_identical(resume(step, restored, SAVED_AT)[-1], history[-1])


@pytest.mark.devices
@pytest.mark.slow
def test_restoring_onto_other_numbers_of_devices(tmp_path):
    def sharded(checkpoint, count):
        mesh = Mesh(jax.devices()[:count], "fsdp")
        return jax.tree.map(
            lambda x: jax.device_put(x, NamedSharding(mesh, P("fsdp") if x.ndim else P())),
            checkpoint,
        )

    tx, step = compiled("looksam")
    saved = resume(step, sharded(fresh(tx), 2), 0)[SAVED_AT]
    for count in (1, 4):
        restored = through_orbax(saved, sharded(fresh(tx), count), tmp_path / str(count))
        g_v = optax.tree.get(restored["opt_state"], "g_v")["dense"]["kernel"]
        assert [shard.data.shape for shard in g_v.addressable_shards] == [(8 // count, 4)] * count
        history = resume(step, restored, SAVED_AT)
        assert_follows(path_of(LOOKSAM, history), LOOKSAM.expected()[SAVED_AT - 1 :])


def test_a_checkpoint_of_another_method_or_model_is_refused():
    tx, step = compiled("looksam")
    with pytest.raises(ValueError, match="field names"):
        through_flax(fresh(compiled("sam")[0]), fresh(tx), None)
    # `flax.serialization` checks no shapes.
    smaller = tx.init(jax.tree.map(lambda w: w[:1], problem.params()))
    restored = through_flax(smaller, fresh(tx)["opt_state"], None)
    with pytest.raises(ValueError, match="does not fit"):
        step(problem.params(), restored, problem.batch(0))


def numpy_adam(method_by_step):
    w, m, v, path = problem.W0, 0.0, 0.0, []
    for t, (method, grad_fns) in enumerate(
        zip(method_by_step, problem.numpy_grad_fns(), strict=True), 1
    ):
        u = method(w, grad_fns)
        m, v = 0.9 * m + 0.1 * u, 0.99 * v + 0.01 * u**2
        w = w - 0.05 * m / (1 - 0.9**t) / (np.sqrt(v / (1 - 0.99**t)) + 1e-8)
        path.append(w)
    return np.array(path)


@pytest.mark.parametrize("name", ["looksam", "momentum_sam"])
def test_turning_sam_on_for_a_run_saved_without_it_keeps_adam_s_moments(name):
    method, adam, switch = BY_NAME[name], optax.adam(0.05, b2=0.99), 2
    old = resume(jax.jit(problem.make_step(adam)), fresh(adam), 0)[switch]
    old = through_flax(old, fresh(adam), None)

    tx = method.optimizer(adam)
    new = tx.init(jax.tree.map(jnp.asarray, old["params"]))
    state = (
        new._replace(inner_state=old["opt_state"]) if method.wraps else (new[0], old["opt_state"])
    )
    history = resume(jax.jit(problem.make_step(tx)), {**old, "opt_state": state}, switch)

    plain = [reference.plain()] * problem.STEPS
    expected = numpy_adam(plain[:switch] + [method.reference(RHO)] * (problem.STEPS - switch))
    np.testing.assert_allclose(path_of(method, history), expected[switch - 1 :], atol=2e-5)
    assert abs(expected - numpy_adam(plain)).max() > 1e-3
