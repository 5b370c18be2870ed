"""With `rho="held_out"`, `fit` reports two losses that can be compared, and disturbs nothing."""

import keras
import numpy as np
import pytest

import sam_optax
from sam_optax._keras import fit as reports
from tests.problem import flat
from tests.test_keras import in_place

pytestmark = pytest.mark.slow

_rng = np.random.default_rng(0)
X, X_HELD = _rng.normal(size=(2, 96, 8)).astype("float32")
Y, Y_HELD = _rng.integers(2, size=(2, 96, 1)).astype("float32")  # Noise: any fit overfits.
HELD = X_HELD, Y_HELD


@pytest.fixture(params=[in_place, sam_optax.keras.SharpnessAware])
def way(request):
    return request.param


@pytest.fixture
def reported(monkeypatch):
    losses = []

    def spy(state, train, held_out):
        losses.append((train, held_out))
        return sam_optax.report_losses(state, train, held_out)

    monkeypatch.setattr(reports, "report_losses", spy)
    return losses


def new(way, rho="held_out", layers=(), rate=0.02, fraction="auto", **options):
    keras.backend.clear_session()
    keras.utils.set_random_seed(0)
    hidden = keras.layers.Dense(32, "tanh")
    model = keras.Sequential(
        [keras.Input((8,)), hidden, *(x() for x in layers), keras.layers.Dense(1)]
    )
    trainer = way(model, sam_optax.sam(rho), ascent_fraction=fraction)
    trainer.compile(keras.optimizers.Adam(rate), "mse", **options)
    return trainer


def test_overfitting_widens_the_target(way):
    trainer = new(way)
    logs = trainer.fit(X, Y, 32, 30, verbose=0, validation_data=HELD).history
    assert logs["sam_reports"] == list(range(30))  # Those that each epoch trained with.
    assert logs["sam_target_angle"][0] == pytest.approx(sam_optax.AutoRadius().angle)
    assert max(logs["sam_target_angle"]) > 2 * logs["sam_target_angle"][0]
    assert logs["sam_gradients_per_step"][-1] < 2  # The ascent is cheap.


@pytest.mark.parametrize(
    ("options", "weights"),
    [
        ({}, {}),
        ({"steps_per_execution": 2}, {"class_weight": {0: 1.0, 1: 9.0}}),
        ({"jit_compile": False}, {"sample_weight": np.arange(96.0)}),
    ],
    ids=str,
)
def test_the_training_loss_is_computed_as_the_validation_loss_is(options, weights, reported):
    layers = keras.layers.BatchNormalization, lambda: keras.layers.Dropout(0.5)
    model = new(in_place, layers=layers, fraction=None, **options)
    logs = model.fit(X, Y, 48 - 8 * len(weights), 2, 0, validation_data=HELD, **weights).history
    assert [held_out for _, held_out in reported] == logs["val_loss"]
    assert reported[-1][0] == pytest.approx(model.evaluate(X, Y, verbose=0), rel=1e-5)
    assert reported[-1][0] != pytest.approx(logs["loss"][-1], rel=0.05)


def test_a_split_with_its_weights_and_averaged_variables(reported):
    model, weight = new(in_place), np.arange(96.0) / 48
    model.compile(keras.optimizers.SGD(0.05, use_ema=True, ema_momentum=0.9), "mse")
    swap = keras.callbacks.SwapEMAWeights()
    model.fit(X, Y, 32, 4, 0, [swap], 1 / 3, sample_weight=weight, validation_freq=2)
    assert len(reported) == 2
    # `fit` ends by putting the average in the weights' place.
    wanted = [
        model.evaluate(X[rows], Y[rows], sample_weight=weight[rows], verbose=0)
        for rows in (slice(64), slice(64, 96))
    ]
    assert reported[-1] == pytest.approx(wanted, rel=1e-5)


def test_it_keeps_the_same_few_hundred_examples_from_all_over_sorted_data(reported):
    x, y = np.zeros((4096, 8)), np.sqrt(np.arange(4096) / 4096)[:, None]
    model = new(in_place, rate=0.0, fraction=None)
    model.fit(x, y, 32, 2, verbose=0, shuffle=False, validation_data=HELD)
    # The model predicts 0, so a batch's loss tells its place.
    assert reported[0][0] == reported[1][0] == pytest.approx((y**2).reshape(16, -1)[:, :32].mean())


def test_callbacks_logs_and_a_generator_see_what_they_see_with_auto(way, reported):
    def run(rho):
        events = []

        def batches():
            for t in range(100):
                events.append(t)
                yield X[t % 3 :: 3], Y[t % 3 :: 3]

        def note(name):
            return lambda *args: events.append(name)

        watcher = keras.callbacks.LambdaCallback(on_epoch_end=note("epoch"))
        watcher.on_test_begin, watcher.on_test_end = note("test"), note("tested")
        trainer = new(way, rho, [lambda: keras.layers.Dropout(0.5)], metrics=["mae"])
        callbacks = keras.callbacks.CallbackList([watcher], add_history=True, model=trainer)
        options = {"validation_data": HELD, "validation_freq": 2, "steps_per_epoch": 3}
        logs = trainer.fit(batches(), epochs=2, shuffle=False, callbacks=callbacks, **options)
        assert len(callbacks.callbacks) == 2
        logs = {
            k: x for k, x in logs.history.items() if k not in ("sam_reports", "sam_target_angle")
        }
        seeds = [x.numpy() for x in trainer.variables if x.dtype == "uint32"]
        return events, flat([logs, trainer.get_metrics_result(), trainer.get_weights()[:4], seeds])

    (events, found), (wanted_events, wanted) = run("held_out"), run("auto")
    assert (events, len(reported)) == (wanted_events, 1)
    np.testing.assert_allclose(found, wanted, rtol=1e-4, atol=1e-6)


def test_a_checkpoint_holds_the_report_of_its_epoch(way, tmp_path):
    def fit(trainer, *callbacks):
        options = {"shuffle": False, "validation_data": HELD, "callbacks": callbacks}
        return trainer.fit(X, Y, 32, 3, verbose=0, **options).history

    path, first, second = tmp_path / "m.weights.h5", new(way), new(way)
    fit(first, keras.callbacks.ModelCheckpoint(path, save_weights_only=True))
    second.optimizer.build(second.trainable_variables)
    second.load_weights(path)
    found, wanted = fit(second), fit(first)
    assert found["sam_reports"] == [3, 4, 5]
    np.testing.assert_allclose(flat(found), flat(wanted), rtol=1e-5)


@pytest.mark.devices
def test_on_several_devices(way, reported):
    with keras.distribution.DataParallel().scope():
        trainer = new(way)
        logs = trainer.fit(X, Y, 32, 2, verbose=0, validation_data=HELD).history
        assert reported[-1][0] == pytest.approx(trainer.evaluate(X, Y, verbose=0), rel=1e-5)
    assert logs["sam_reports"] == [0, 1]


def test_fit_needs_validation_but_train_on_batch_keeps_the_angle_that_it_has(way):
    trainer, steady = new(way), new(way, "auto")
    with pytest.raises(ValueError, match=r'validation_split.*rho="auto"'):
        trainer.fit(X, Y, verbose=0)
    found, wanted = ([x.train_on_batch(X, Y) for _ in range(4)] for x in (trainer, steady))
    assert all(np.ndim(loss) == 0 for loss in found)
    np.testing.assert_allclose(found, wanted, rtol=1e-5)
    assert trainer.train_on_batch(X, Y, return_dict=True).keys() == {"loss"}
