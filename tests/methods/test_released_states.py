"""What the releases saved opens today, also in a process that has built no method."""

import pickle
import subprocess
import sys

import chex
import numpy as np
import optax
import pytest
from flax import serialization

from tests import problem
from tests.fixtures import FOLDER, format_2, format_3, fresh

FORMATS = {2: format_2, 3: format_3}
SAVED = [(number, name) for number, saved in FORMATS.items() for name in saved.OPTIMIZERS]


@pytest.mark.parametrize(("number", "name"), SAVED)
def test_a_state_opens_whole_and_goes_on_as_it_did(number, name):
    release = FORMATS[number]
    tx, data = release.OPTIMIZERS[name](), release.saved_path(name, "msgpack").read_bytes()
    saved, later = pickle.loads(release.saved_path(name, "pickle").read_bytes())
    chex.assert_trees_all_equal_shapes_and_dtypes(
        serialization.msgpack_restore(data), serialization.to_state_dict(fresh(tx))
    )
    chex.assert_trees_all_equal(serialization.from_bytes(fresh(tx), data), saved)
    today = release.carry_on(tx, saved)
    chex.assert_trees_all_equal_shapes_and_dtypes(today, later)
    if not name.startswith("auto"):
        np.testing.assert_allclose(problem.flat(today), problem.flat(later), atol=3e-4)


@pytest.mark.parametrize(("number", "name"), [x for x in SAVED if x[1].startswith("auto")])
def test_a_steered_radius_goes_on_with_no_jump(number, name):
    release = FORMATS[number]
    tx = release.OPTIMIZERS[name]()
    run = pickle.loads(release.saved_path(name, "pickle").read_bytes())[1]
    held = float(optax.tree.get(run["opt_state"], "next_radius"))
    start = int(run["opt_state"][0].num_second_grads)
    while run["opt_state"][0].num_second_grads == start:
        run = release.carry_on(tx, run, [0])
    state = run["opt_state"][0]
    share = state.step / 128 if (number, name) == (2, "auto") else 1
    assert state.radius == pytest.approx(share * held, rel=1e-6)
    assert 0.5 < state.ascent_state.steering.next_radius / held < 4


@pytest.mark.parametrize("suffix", ["weights.h5", "keras"])
@pytest.mark.parametrize("name", format_3.KERAS_METHODS)
def test_a_keras_file_of_format_3_opens_whole_and_goes_on_as_it_did(name, suffix):
    pytest.importorskip("keras")
    model, file = format_3.keras_model(name), f"keras_{name}"
    saved, later = pickle.loads(format_3.saved_path(file, "pickle").read_bytes())
    model.optimizer.build(model.trainable_variables)
    model.load_weights(format_3.saved_path(file, suffix))
    chex.assert_trees_all_equal(format_3.keras_steps(model, []), saved)
    if name != "auto":
        chex.assert_trees_all_close(format_3.keras_steps(model), later, atol=1e-5)


def test_a_process_that_has_built_no_method_reads_them():
    code = """if True:
        import pickle, sys, sam_optax
        saved = [pickle.loads(open(path, "rb").read()) for path in sys.argv[1:]]
        for run in saved[0], saved[1][0]:
            w = sam_optax.eval_params(run["opt_state"], run["params"])["dense"]["bias"]
            assert abs(w - run["params"]["dense"]["bias"]).max() > 1e-3
            print(round(float(sam_optax.metrics(run["opt_state"])["radius"]), 3))
        for run in saved[2:]:
            print(sam_optax.metrics(run[0]["opt_state"])["gradients_per_step"])
    """
    paths = [format_2.saved_path(name, "pickle") for name in ("frozen_momentum", "auto")]
    paths += [format_3.saved_path(name, "pickle") for name in ("auto", "friendly")]
    command = [sys.executable, "-c", code, FOLDER / "momentum_sam.pickle", *paths]
    assert subprocess.check_output(command, text=True).split() == ["0.2", "0.2", *["2.0"] * 3]
