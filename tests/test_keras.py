"""`SharpnessAware` follows the float64 references through `fit`, and behaves as a Keras model."""

import keras
import numpy as np
import pytest

import sam_optax
from sam_optax.keras import SharpnessAware
from tests import problem, reference
from tests.family import BY_NAME, RHO, assert_follows, each
from tests.problem import BATCH, STEPS

X, Y = (x.reshape(STEPS * BATCH, -1).astype(np.float32) for x in (problem.XS, problem.YS))
SAM, LOOKSAM = BY_NAME["sam"], BY_NAME["looksam"]

pytestmark = pytest.mark.slow


class Affine(keras.layers.Layer):
    def build(self, shape):
        self.beta, self.gamma = (self.add_weight((4,), name=name) for name in ("beta", "gamma"))

    def call(self, x):
        return x * self.gamma + self.beta


def network(regulariser=None, dtype=None):
    """The model of `problem`."""
    dense = keras.layers.Dense(4, "tanh", kernel_regularizer=regulariser, dtype=dtype)
    model = keras.Sequential([keras.Input((8,)), dense, Affine(dtype=dtype)])
    bias, kernel, beta, gamma = (problem.W0[layer] for layer in problem.LAYERS)
    model.set_weights([kernel.reshape(8, 4), bias, beta, gamma])
    return model


def weights(model):
    kernel, bias, *rest = model.get_weights()[:4]
    return problem.flat([bias, kernel, *rest])


def loss(y, y_pred):
    return 0.5 * keras.ops.sum((y_pred - y) ** 2, axis=-1)


def compiled(model, method, optimizer=None, metrics=None, **options):
    trainer = SharpnessAware(model, method, **options)
    # Keras's decay is decoupled, so that of `reference.train` goes in by hand.
    trainer.compile(optimizer or DecayingSGD(0.1, momentum=0.5), loss, metrics=metrics)
    return trainer


class DecayingSGD(keras.optimizers.SGD):
    def update_step(self, gradient, variable, learning_rate):
        super().update_step(gradient + 0.01 * variable, variable, learning_rate)


def fit(trainer, callbacks=(), **options):
    """Returns the weights after each step, and the logs of each epoch."""

    class Record(keras.callbacks.Callback):
        def on_train_batch_end(self, batch, logs):
            path.append(weights(self.model))

        async_safe = False

    path = []
    history = trainer.fit(
        X, Y, BATCH, shuffle=False, verbose=0, callbacks=[Record(), *callbacks], **options
    )
    return np.array(path), history.history


def built(method, **options):
    return method.factory(rho=RHO, **method.options, **options)


@each([BY_NAME[name] for name in ("sam", "looksam", "asam", "vasso", "sam_on", "late_sam")])
def test_trajectory(method):
    assert_follows(fit(compiled(network(), built(method)))[0], method.expected())


def test_a_steered_radius_with_a_cheap_ascent_and_its_logs():
    trainer = compiled(network(), sam_optax.sam("auto"), ascent_fraction=0.5)
    path, logs = fit(trainer, epochs=3, validation_data=(X, Y))
    steered = reference.Steered(is_probe=lambda t: t in (0, 1, 2, 4, 8, 16))
    grad_fns = problem.numpy_cheap_grad_fns(steps=3 * STEPS)
    wanted = reference.train(reference.sam(steered, ascent=steered), problem.W0, grad_fns)
    np.testing.assert_allclose(path, wanted, atol=3e-4)
    assert logs["sam_radius"][-1] == pytest.approx(steered.share * steered.rho, rel=0.01)
    assert steered.rho > 0.01
    assert {"loss", "val_loss", "sam_angle", "sam_gradients_per_step"} <= logs.keys()


def test_sample_weights_and_regularisers_shape_both_gradients():
    def gradient(t):
        first_half = problem.numpy_grad_fn(problem.XS[t][:4], problem.YS[t][:4])
        return [lambda w: first_half(w) + 0.2 * w * problem.indicator(problem.KERNEL)]

    trainer = compiled(network(keras.regularizers.L2(0.1)), built(SAM))
    path, _ = fit(trainer, sample_weight=np.tile([2.0] * 4 + [0.0] * 4, STEPS))
    wanted = reference.train(reference.sam(RHO), problem.W0, list(map(gradient, range(STEPS))))
    assert_follows(path, wanted)


def test_at_radius_zero_it_is_keras_with_one_dropout_and_one_move_of_batchnorm():
    def run(wrap):
        keras.utils.set_random_seed(0)
        layers = [
            keras.layers.Dense(4),
            keras.layers.Dropout(0.5),
            keras.layers.BatchNormalization(),
        ]
        model = keras.Sequential(
            [keras.Input((8,)), keras.layers.Dense(8, trainable=False), *layers]
        )
        trainer = wrap(model)
        trainer.compile(keras.optimizers.SGD(0.1), loss, metrics=["mae"])
        logs = trainer.fit(X, Y, 10, shuffle=False, verbose=0).history
        results = trainer.evaluate(X, Y, verbose=0), trainer.predict(X, verbose=0)
        return problem.flat([model.get_weights(), logs, results])

    plain = run(lambda model: model)
    found = run(lambda model: SharpnessAware(model, sam_optax.sam(0.0)))
    np.testing.assert_allclose(found, plain, atol=1e-5)


def test_mixed_precision_with_a_loss_scale_that_changes():
    optimizer = keras.optimizers.LossScaleOptimizer(DecayingSGD(0.1, 0.5), 16.0, 2)
    trainer = compiled(network(dtype="mixed_float16"), built(BY_NAME["vasso"]), optimizer)
    np.testing.assert_allclose(fit(trainer)[0], BY_NAME["vasso"].expected(), atol=5e-3)
    assert optimizer.dynamic_scale.numpy() > 16


@pytest.mark.devices
@pytest.mark.parametrize("splits_weights", [False, True])
def test_distribution(splits_weights):
    distribution = keras.distribution.DataParallel()
    if splits_weights:
        layout = keras.distribution.LayoutMap(keras.distribution.DeviceMesh((2, 4), ["b", "m"]))
        layout[".*kernel"] = (None, "m")
        distribution = keras.distribution.ModelParallel(layout_map=layout, batch_dim_name="b")
    with distribution.scope():
        assert_follows(fit(compiled(network(), built(LOOKSAM)))[0], LOOKSAM.expected())


def test_an_interrupted_fit_resumes(tmp_path):
    def interrupt(epoch, logs):
        if epoch == 1:
            raise KeyboardInterrupt

    def run(*callbacks):
        backup = keras.callbacks.BackupAndRestore(tmp_path / "backup")
        return fit(compiled(network(), built(LOOKSAM)), [backup, *callbacks], epochs=2)[0]

    with pytest.raises(KeyboardInterrupt):
        run(keras.callbacks.LambdaCallback(on_epoch_begin=interrupt))
    wanted = reference.train(LOOKSAM.reference(RHO), problem.W0, problem.numpy_grad_fns() * 2)
    np.testing.assert_allclose(run(), wanted[STEPS:], atol=2e-5)


def test_an_unbuilt_model_trains_and_saves_with_no_trace_of_the_method(tmp_path):
    model = keras.Sequential([keras.layers.Dense(4)])
    checkpoint = keras.callbacks.ModelCheckpoint(tmp_path / "model.keras")
    compiled(model, built(LOOKSAM)).fit(X, Y, verbose=0, callbacks=[checkpoint])
    loaded = keras.saving.load_model(tmp_path / "model.keras")
    assert type(loaded) is keras.Sequential
    np.testing.assert_array_equal(*(problem.flat(m.get_weights()) for m in (loaded, model)))


def test_a_subclassed_model_is_built_by_its_first_call():
    class Net(keras.Model):
        def __init__(self):
            super().__init__()
            self.dense = keras.layers.Dense(4)

        def call(self, x):
            return self.dense(x)

    trainer = compiled(Net(), built(LOOKSAM))
    losses = trainer.fit(X, Y, epochs=3, verbose=0).history["loss"]
    assert losses[-1] < losses[0]
    assert [v.shape for v in trainer.method_state.weights if v.shape] == [(8, 4), (4,)]


def test_named_outputs_keep_their_losses_and_logs():
    def logs(wrap):
        keras.utils.set_random_seed(0)
        x = keras.Input((8,))
        trainer = wrap(keras.Model(x, [keras.layers.Dense(4, name=name)(x) for name in "za"]))
        trainer.compile("sgd", {"a": "mae", "z": "mse"}, metrics={"a": "mse"})
        return trainer.fit(X, {"a": Y, "z": -Y}, shuffle=False, verbose=0).history

    plain, found = logs(lambda model: model), logs(lambda m: SharpnessAware(m, sam_optax.sam(0.0)))
    assert found.keys() == plain.keys()
    np.testing.assert_allclose(problem.flat(found), problem.flat(plain), rtol=1e-5)


def test_a_change_of_the_trainable_layers_is_told():
    trainer = SharpnessAware(network(), built(LOOKSAM))
    trainer.model.layers[0].trainable = False
    trainer.compile("sgd", loss)
    with pytest.raises(ValueError, match="make a new `SharpnessAware"):
        fit(trainer)


def test_what_cannot_work_is_refused(monkeypatch):
    class OwnStep(keras.Sequential):
        def train_step(self, state, data): ...

    with pytest.raises(TypeError, match="its own `train_step`"):
        SharpnessAware(OwnStep(), built(SAM))
    for method in (SAM.optimizer(), BY_NAME["momentum_sam"].optimizer(), sam_optax.sam):
        with pytest.raises(TypeError, match="one two-gradient method"):
            SharpnessAware(network(), method)
    model = network()
    monkeypatch.setattr(keras.backend, "backend", lambda: "torch")
    with pytest.raises(RuntimeError, match="KERAS_BACKEND"):
        SharpnessAware(model, built(SAM))


def test_the_final_compression_goes_by_the_names_and_weights_of_training():
    x = keras.Input((3, 8))
    attention, frozen = (
        keras.layers.MultiHeadAttention(2, 4),
        keras.layers.Dense(4, trainable=False),
    )
    model, compress = keras.Model(x, frozen(attention(x, x))), sam_optax.compression.prune_n_m()
    trainer = sam_optax.keras.SharpnessAware(model, sam_optax.cram(compress))
    trainer.compile("adam", "mse")
    trainer.fit(np.arange(48).reshape(2, 3, 8) / 48, np.ones((2, 3, 4)), verbose=0)
    trainer.compress(compress)
    kernel, bias = attention.get_weights()[:2]
    assert ((kernel.reshape(2, 4, -1) == 0).sum(1) == 2).all()
    assert bias.all()
    assert frozen.get_weights()[0].all()
    with pytest.raises(TypeError, match=r"SharpnessAware\.compress"):
        compress(model.trainable_variables)
