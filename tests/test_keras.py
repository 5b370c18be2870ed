"""`enable` and `SharpnessAware` follow the float64 references, and otherwise behave as Keras."""

import pickle
import subprocess
import sys

import keras
import numpy as np
import pytest
import scipy.sparse

import sam_optax
from sam_optax.keras import SharpnessAware, enable
from tests import problem, reference
from tests.family import BY_NAME, RHO, assert_follows, each
from tests.fixtures import FOLDER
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


def in_place(model, method, **options):
    enable(model, method, **options)
    return model


def plain(model, method):
    return model


@pytest.fixture(params=[in_place, SharpnessAware])
def way(request):
    return request.param


def compiled(way, model, method, optimizer=None, metrics=None, **options):
    trainer = way(model, method, **options)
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
def test_trajectory(way, method):
    assert_follows(fit(compiled(way, network(), built(method)))[0], method.expected())


def test_a_steered_radius_with_a_cheap_ascent_and_its_logs(way):
    method = sam_optax.sam(sam_optax.AutoRadius(0.6))
    trainer = compiled(way, network(), method, ascent_fraction=0.5)
    path, logs = fit(trainer, epochs=3, validation_data=(X, Y))
    steered = reference.Steered(on_own_rows=True)
    grad_fns = problem.numpy_cheap_grad_fns(steps=3 * STEPS, moving=True)
    wanted = reference.train(reference.sam(steered, ascent=steered), problem.W0, grad_fns)
    np.testing.assert_allclose(path, wanted, atol=3e-4)
    last_used = steered.sizes[0][-1]  # `steered.rho` is already that of the step after.
    assert logs["sam_radius"][-1] == pytest.approx(steered.share * last_used, rel=0.01)
    assert steered.rho > 0.01
    assert {"loss", "val_loss", "sam_angle", "sam_gradients_per_step"} <= logs.keys()


def test_sample_weights_and_regularisers_shape_both_gradients(way):
    def gradient(t):
        first_half = problem.numpy_grad_fn(problem.XS[t][:4], problem.YS[t][:4])
        return [lambda w: first_half(w) + 0.2 * w * problem.indicator(problem.KERNEL)]

    trainer = compiled(way, network(keras.regularizers.L2(0.1)), built(SAM))
    path, _ = fit(trainer, sample_weight=np.tile([2.0] * 4 + [0.0] * 4, STEPS))
    wanted = reference.train(reference.sam(RHO), problem.W0, list(map(gradient, range(STEPS))))
    assert_follows(path, wanted)


def test_at_radius_zero_it_is_keras_with_one_dropout_and_one_move_of_batchnorm(way):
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

    wanted = run(lambda model: model)
    found = run(lambda model: way(model, sam_optax.sam(0.0)))
    np.testing.assert_allclose(found, wanted, atol=1e-5)


def test_mixed_precision_with_a_loss_scale_that_changes(way):
    optimizer = keras.optimizers.LossScaleOptimizer(DecayingSGD(0.1, 0.5), 16.0, 2)
    trainer = compiled(way, network(dtype="mixed_float16"), built(BY_NAME["vasso"]), optimizer)
    np.testing.assert_allclose(fit(trainer)[0], BY_NAME["vasso"].expected(), atol=5e-3)
    assert optimizer.dynamic_scale.numpy() > 16


def test_a_cheap_ascent_does_not_overflow_where_the_batch_does_not():
    def run(dtype, optimizer):
        method = sam_optax.sam(RHO, monitor=True)
        return fit(
            compiled(in_place, network(dtype=dtype), method, optimizer, ascent_fraction=0.25)
        )

    def sgd():
        return keras.optimizers.SGD(0.02)

    # The scale starts too high, and settles just under the batch's own limit.
    optimizer = keras.optimizers.LossScaleOptimizer(sgd(), 2.0**14)
    path, logs = run("mixed_float16", optimizer)
    assert logs["sam_unperturbed_steps"] == [0]
    assert optimizer.dynamic_scale.numpy() == 2**14
    np.testing.assert_allclose(path, run("float32", sgd())[0], atol=2e-3)


def test_the_loss_scale_hears_of_an_overflow_and_the_steered_radius_does_not():
    optimizer = keras.optimizers.LossScaleOptimizer(keras.optimizers.SGD(0.02), 2.0**10)
    model = network(dtype="mixed_float16")
    enable(model, sam_optax.sam("held_out"), ascent_fraction="auto")
    model.compile(optimizer, "mse")

    def after_step(y):
        model.train_on_batch(np.resize(X, (128, 8)), y)
        steering = model.sam_optax.read().ascent_state.steering.radius_state
        return weights(model), float(steering.next_radius), optimizer.dynamic_scale.numpy()

    y = np.resize(Y, (128, 4))
    *_, (w, radius, scale) = (after_step(y) for _ in range(4))
    assert radius > 0
    assert scale == 2**10
    for halvings in (1, 2):  # A far target overflows the backward pass alone.
        found = after_step(np.where(np.arange(128)[:, None] == 1, 1e6, y))
        np.testing.assert_array_equal(found[0], w)
        assert found[1:] == (radius, scale / 2**halvings)


@pytest.mark.parametrize("fraction", [None, 0.5])
def test_a_stateful_rnn_trains_but_its_batch_cannot_be_cut(fraction):
    def run(way, rho=0.0, **options):
        keras.utils.set_random_seed(0)
        rnn = keras.layers.SimpleRNN(4, stateful=True)
        model = keras.Sequential([keras.Input(batch_shape=(BATCH, 2, 4)), rnn])
        trainer = compiled(way, model, sam_optax.sam(rho), **options)
        trainer.fit(X.reshape(-1, 2, 4), Y, BATCH, shuffle=False, verbose=0)
        return problem.flat([model.get_weights(), rnn.states[0].numpy()])

    if fraction:
        with pytest.raises(ValueError, match="stateful RNN's is, leave out `ascent_fraction`"):
            run(in_place, ascent_fraction=fraction)
    else:
        np.testing.assert_allclose(run(in_place), run(plain), atol=1e-5)


def test_a_schedule_for_the_radius_counts_batches_under_accumulation():
    method = sam_optax.sam(lambda step: 0.01 * step, monitor=True)
    optimizer = keras.optimizers.SGD(0.1, gradient_accumulation_steps=2)
    logs = fit(compiled(in_place, network(), method, optimizer))[1]
    assert logs["sam_radius"] == pytest.approx([0.01 * (STEPS - 1)])


@pytest.mark.devices
@pytest.mark.parametrize("splits_weights", [False, True])
def test_distribution(way, splits_weights):
    distribution = keras.distribution.DataParallel()
    if splits_weights:
        layout = keras.distribution.LayoutMap(keras.distribution.DeviceMesh((2, 4), ["b", "m"]))
        layout[".*kernel"] = (None, "m")
        distribution = keras.distribution.ModelParallel(layout_map=layout, batch_dim_name="b")
    with distribution.scope():
        assert_follows(fit(compiled(way, network(), built(LOOKSAM)))[0], LOOKSAM.expected())


def test_an_interrupted_fit_resumes(way, tmp_path):
    def interrupt(epoch, logs):
        if epoch == 1:
            raise KeyboardInterrupt

    def run(*callbacks):
        backup = keras.callbacks.BackupAndRestore(tmp_path / "backup")
        return fit(compiled(way, network(), built(LOOKSAM)), [backup, *callbacks], epochs=2)[0]

    with pytest.raises(KeyboardInterrupt):
        run(keras.callbacks.LambdaCallback(on_epoch_begin=interrupt))
    np.testing.assert_allclose(run(), second_epoch(), atol=2e-5)


def test_an_unbuilt_model_trains_and_saves_with_no_trace_of_the_method(way, tmp_path):
    model = keras.Sequential([keras.layers.Dense(4)])
    checkpoint = keras.callbacks.ModelCheckpoint(tmp_path / "model.keras")
    compiled(way, model, built(LOOKSAM)).fit(X, Y, verbose=0, callbacks=[checkpoint])
    loaded = keras.saving.load_model(tmp_path / "model.keras", compile=False)
    assert type(loaded) is keras.Sequential
    np.testing.assert_array_equal(*(problem.flat(m.get_weights()) for m in (loaded, model)))


def test_a_subclassed_model_is_built_by_its_first_call(way):
    class Net(keras.Model):
        def __init__(self):
            super().__init__()
            self.dense = keras.layers.Dense(4)

        def call(self, x):
            return self.dense(x)

    trainer = compiled(way, Net(), built(LOOKSAM))
    losses = trainer.fit(X, Y, epochs=3, verbose=0).history["loss"]
    assert losses[-1] < losses[0]
    state = trainer.get_state_tree()["non_trainable_variables"]
    assert {x.shape for x in keras.tree.flatten(state)} == {(), (8, 4), (4,)}


def test_named_outputs_keep_their_losses_and_logs(way):
    def logs(wrap):
        keras.utils.set_random_seed(0)
        x = keras.Input((8,))
        trainer = wrap(keras.Model(x, [keras.layers.Dense(4, name=name)(x) for name in "za"]))
        trainer.compile("sgd", {"a": "mae", "z": "mse"}, metrics={"a": "mse"})
        return trainer.fit(X, {"a": Y, "z": -Y}, shuffle=False, verbose=0).history

    wanted, found = logs(lambda model: model), logs(lambda m: way(m, sam_optax.sam(0.0)))
    assert found.keys() == wanted.keys()
    np.testing.assert_allclose(problem.flat(found), problem.flat(wanted), rtol=1e-5)


def test_sparse_batches_count_in_the_logs_by_their_examples(way):
    def logged(way, **options):
        keras.utils.set_random_seed(0)
        model = keras.Sequential([keras.Input((8,), sparse=True), keras.layers.Dense(4)])
        x = scipy.sparse.csr_matrix(np.tril(X[:8]))
        trainer = compiled(way, model, sam_optax.sam(0.0), **options)
        return trainer.fit(x, Y[:8], 4, shuffle=False, verbose=0).history["loss"]

    np.testing.assert_allclose(logged(way), logged(plain), rtol=1e-5)
    with pytest.raises(ValueError, match="sparse batch cannot be cut"):
        logged(way, ascent_fraction=0.5)


def test_unfreezing_starts_the_method_afresh(way):
    model = network()
    model.trainable = False
    trainer = compiled(way, model, built(LOOKSAM))
    assert (fit(trainer)[0] == weights(network())).all()
    model.trainable = True
    model.layers[0].trainable = False
    trainer.compile("sgd", loss)
    fit(trainer)
    model.layers[0].trainable = True
    model.set_weights(network().get_weights())
    trainer.compile(DecayingSGD(0.1, momentum=0.5), loss)
    assert_follows(fit(trainer)[0], LOOKSAM.expected())


@pytest.mark.parametrize("options", [{"steps_per_execution": 3}, {"run_eagerly": True}], ids=str)
def test_the_state_is_carried_however_keras_runs_its_steps(way, options):
    trainer = way(network(), built(LOOKSAM))
    trainer.compile(DecayingSGD(0.1, momentum=0.5), loss, **options)
    assert_follows(fit(trainer)[0][-1], LOOKSAM.expected()[-1])


def test_a_model_that_has_been_fitted_takes_the_method_from_its_next_batch():
    model, path = compiled(plain, network(), None), []
    model.train_on_batch(X, Y)
    model.set_weights(network().get_weights())
    model.optimizer.set_weights([0 * x if x.shape else x for x in model.optimizer.variables])
    enable(model, built(LOOKSAM))
    for x, y in zip(np.split(X, STEPS), np.split(Y, STEPS), strict=True):
        model.train_on_batch(x, y)
        path.append(weights(model))
    assert_follows(np.array(path), LOOKSAM.expected())


class Noisy(keras.Model):
    """Its `call` takes no `training`, and it holds a metric."""

    def __init__(self):
        super().__init__()
        layers = keras.layers.Dense(4), keras.layers.Dropout(0.5), keras.layers.BatchNormalization()
        self.parts, self.held = list(layers), keras.metrics.Mean(name="held")

    def call(self, x):
        for layer in self.parts:
            x = layer(x)
        return x


class OwnLoss(Noisy):
    def __init__(self):
        super().__init__()
        self.tracker = keras.metrics.Mean(name="loss")

    @property
    def metrics(self):
        return [self.tracker]

    def compute_loss(self, x, y, y_pred, sample_weight, training=True):
        value = keras.ops.mean(keras.ops.abs(y - y_pred))
        self.tracker.update_state(2 * value)
        return value


@pytest.mark.parametrize(
    ("way", "kind"), [(in_place, Noisy), (SharpnessAware, Noisy), (in_place, OwnLoss)]
)
def test_at_radius_zero_a_subclassed_model_trains_and_logs_as_in_keras(way, kind):
    def run(way):
        keras.utils.set_random_seed(0)
        model = kind()
        model(X)
        trainer = compiled(way, model, sam_optax.sam(0.0), metrics=["mae"])
        logs = trainer.fit(X, Y, 10, shuffle=False, verbose=0, validation_data=(X, Y)).history
        results = trainer.evaluate(X, Y, verbose=0), trainer(X, training=True)
        return list(logs), problem.flat([model.get_weights(), logs, results])

    (names, found), (wanted_names, wanted) = run(way), run(plain)
    assert names == wanted_names
    np.testing.assert_allclose(found, wanted, atol=1e-5)


def test_in_place_the_model_gains_nothing_that_keras_lists():
    def seen(way):
        keras.backend.clear_session()
        model, lines = compiled(way, network(), built(LOOKSAM), "adam"), []
        fit(model)
        model.summary(print_fn=lines.append)
        variables = [v.path for v in (*model.variables, *model.optimizer.variables)]
        return type(model), model.to_json(), lines, variables, model.metrics_names

    assert seen(in_place) == seen(plain)


def test_keras_alone_loads_a_model_trained_in_place_with_its_optimiser(tmp_path):
    model = in_place(keras.Sequential([keras.Input((8,)), keras.layers.Dense(4)]), built(LOOKSAM))
    model.compile("adam", "mse")
    model.fit(X, Y, verbose=0)
    model.save(tmp_path / "m.keras")
    script = """if True:
        import sys, warnings, keras, numpy as np
        warnings.filterwarnings("error", "Skipping")
        model = keras.saving.load_model("m.keras")
        assert "sam_optax" not in sys.modules
        np.savez("found", *model.get_weights(), *model.optimizer.variables)
    """
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True)
    found = list(np.load(tmp_path / "found.npz").values())
    wanted = [x.numpy() for x in (*model.weights, *model.optimizer.variables)]
    np.testing.assert_array_equal(problem.flat(found), problem.flat(wanted))


def orbax(folder):
    pytest.importorskip("orbax.checkpoint")
    if not hasattr(keras.callbacks, "OrbaxCheckpoint"):
        pytest.skip("needs a later Keras")
    return keras.callbacks.OrbaxCheckpoint(str(folder))


def resumed(trainer, path):
    trainer.optimizer.build(trainer.trainable_variables)
    trainer.load_weights(path)
    return fit(trainer)[0]


def second_epoch():
    return reference.train(LOOKSAM.reference(RHO), problem.W0, problem.numpy_grad_fns() * 2)[STEPS:]


@pytest.mark.parametrize("name", ["m.weights.h5", "m.weights.json", "m.keras", "orbax"])
def test_a_checkpoint_resumes_the_method(way, name, tmp_path):
    def new():
        keras.backend.clear_session()  # Orbax goes by the layers' names.
        return compiled(way, network(), built(LOOKSAM))

    path, trainer = tmp_path / name, new()
    if name == "m.weights.json":
        fit(trainer)
        trainer.save_weights(path, max_shard_size=200 / 2**30)
    elif name == "orbax":
        fit(trainer, [orbax(path)])
    else:
        fit(trainer, [keras.callbacks.ModelCheckpoint(path, save_weights_only="h5" in name)])
    if (way, name) == (SharpnessAware, "m.keras"):  # This holds the model alone.
        (again := new()).load_weights(path)
        assert_follows(weights(again), LOOKSAM.expected()[-1])
    else:
        np.testing.assert_allclose(resumed(new(), path), second_epoch(), atol=2e-5)


def test_a_wrapper_resumes_from_the_weights_that_commit_0022280_saved():
    trainer = compiled(SharpnessAware, network(), built(LOOKSAM))
    found = resumed(trainer, FOLDER / "format_2" / "keras_looksam.weights.h5")
    np.testing.assert_allclose(found, second_epoch(), atol=2e-5)


def test_weights_load_whatever_method_they_were_saved_with(tmp_path):
    path, model = tmp_path / "m.weights.h5", compiled(in_place, network(), built(LOOKSAM))
    network().save_weights(path)
    with pytest.warns(UserWarning, match="for optimizer"):
        model.load_weights(path)
    assert_follows(fit(model)[0], LOOKSAM.expected())
    model.save_weights(path)
    other = in_place(network(), sam_optax.sam("auto"))
    with pytest.warns(sam_optax.SAMWarning, match="another method"):
        other.load_weights(path)
    np.testing.assert_array_equal(weights(other), weights(model))


@pytest.mark.parametrize("inputs", [[], [keras.Input((8,))]], ids=["unbuilt", "built"])
def test_a_loaded_wrapper_predicts_but_asks_for_a_method_to_train(inputs, tmp_path):
    trainer = SharpnessAware(keras.Sequential([*inputs, keras.layers.Dense(4)]), built(LOOKSAM))
    trainer.compile("adam", "mse")
    trainer.fit(X, Y, verbose=0, callbacks=[orbax(tmp_path)])
    with pytest.warns(sam_optax.SAMWarning, match="skipped"):
        copy = pickle.loads(pickle.dumps(trainer))
    for loaded in (keras.saving.load_model(tmp_path), copy):
        np.testing.assert_array_equal(loaded(X), trainer(X))
        with pytest.raises(ValueError, match="does not hold the method"):
            loaded.fit(X, Y, verbose=0)


@pytest.mark.parametrize("name", ["m.keras", "m.h5"])
def test_a_wrapper_saves_no_optimiser_that_its_model_had_before(name, tmp_path):
    model, path = keras.Sequential([keras.Input((8,)), keras.layers.Dense(4)]), str(tmp_path / name)
    model.compile("adam", "mse")
    trainer, wanted = compiled(SharpnessAware, model, built(SAM)), model(X)
    trainer.save(path)
    assert not keras.saving.load_model(path).compiled
    model.set_weights([0 * w for w in model.get_weights()])
    trainer.load_weights(path)
    np.testing.assert_array_equal(model(X), wanted)
    assert model.compiled is True
    assert isinstance(model.optimizer, keras.optimizers.Adam)


def test_a_wrapper_s_own_layer_is_perturbed_and_trained(tmp_path):
    class WithHead(SharpnessAware):
        def __init__(self, whole, method):
            super().__init__(keras.Sequential([keras.Input((8,)), whole.layers[0]]), method)
            self.head = whole.layers[1]

        def call(self, x, training=None):
            return self.head(super().call(x, training))

    whole = network()
    trainer = compiled(WithHead, whole, built(LOOKSAM))
    trainer.fit(X, Y, BATCH, shuffle=False, verbose=0)
    assert_follows(weights(whole), LOOKSAM.expected()[-1])
    trainer.save_weights(tmp_path / "m.weights.h5")
    whole = network()
    trainer = compiled(WithHead, whole, built(LOOKSAM))
    resumed(trainer, tmp_path / "m.weights.h5")
    assert_follows(weights(whole), second_epoch()[-1])
    with pytest.raises(TypeError, match="Make the `WithHead` again"):
        WithHead.from_config(trainer.get_config())


def test_each_way_names_what_it_cannot_do(monkeypatch):
    with pytest.raises(TypeError, match=r"own `compute_loss`.*keras\.enable"):
        SharpnessAware(OwnLoss(), built(SAM))
    model = compiled(in_place, network(), built(SAM))
    with pytest.raises(TypeError, match="train_on_batch"):
        model.train_step(([], [], model.optimizer.variables, []), (X, Y))
    monkeypatch.setattr(keras.config, "is_nnx_enabled", lambda: True)
    with pytest.raises(RuntimeError, match="KERAS_NNX_ENABLED"):
        enable(model, built(SAM))


def test_what_cannot_work_is_refused(way, monkeypatch):
    class OwnStep(keras.Sequential):
        def train_step(self, state, data): ...

    with pytest.raises(TypeError, match="its own `train_step`"):
        way(OwnStep(), built(SAM))
    for method in (SAM.optimizer(), BY_NAME["momentum_sam"].optimizer(), sam_optax.sam):
        with pytest.raises(TypeError, match="one two-gradient method"):
            way(network(), method)
    model = network()
    monkeypatch.setattr(keras.backend, "backend", lambda: "torch")
    with pytest.raises(RuntimeError, match="KERAS_BACKEND"):
        way(model, built(SAM))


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
