"""Real KerasHub tasks, tiny and loaded from local presets, follow SAM as it is written out here."""

import functools
import io
import operator
import re

import jax
import numpy as np
import optax
import pytest

import sam_optax
from tests.problem import first_row, flat
from tests.test_docs import DOCS, blocks

keras_hub = pytest.importorskip("keras_hub")
keras = pytest.importorskip("keras")
models = keras_hub.models

pytestmark = pytest.mark.filterwarnings("ignore:`shuffle=True` was passed")

RHO, RATE, EPOCHS = 0.2, 0.1, 2
WORDS = ["a", "fine", "dull", "film", "acting"]
TEXTS, LABELS = ["a fine film", "a dull film", "fine acting", "fine film"], np.array([1, 0, 1, 1])
PIXELS = np.random.default_rng(0).integers(256, size=(4, 12, 12, 3)).astype("float32")
LOSS = keras.losses.SparseCategoricalCrossentropy(from_logits=True)


def bert():
    tokenizer = models.BertTokenizer(["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *WORDS])
    backbone = models.BertBackbone(10, 1, 2, 8, 8, dropout=0.0, max_sequence_length=6)
    preprocessor = models.BertTextClassifierPreprocessor(tokenizer, sequence_length=6)
    return models.BertTextClassifier(backbone, 2, preprocessor, dropout=0.0)


def vit():
    converter = keras_hub.layers.ViTImageConverter(image_size=(8, 8), scale=2 / 255, offset=-1.0)
    preprocessor = models.ViTImageClassifierPreprocessor(converter)
    return models.ViTImageClassifier(models.ViTBackbone((8, 8, 3), 4, 1, 2, 8, 8), 2, preprocessor)


def gemma():
    proto, train = io.BytesIO(), pytest.importorskip("sentencepiece").SentencePieceTrainer.train
    ids = {"pad_id": 0, "bos_id": 1, "eos_id": 2, "unk_id": 3}
    pieces = {f"{name}_piece": f"<{name}>" for name in ("pad", "bos", "eos")}
    options = {"model_type": "word", "vocab_size": 9, **ids, **pieces}
    train(sentence_iterator=iter(TEXTS), model_writer=proto, **options)
    preprocessor = models.GemmaCausalLMPreprocessor(models.GemmaTokenizer(proto.getvalue()), 6)
    return models.GemmaCausalLM(models.GemmaBackbone(9, 1, 2, 1, 8, 8, 4), preprocessor)


DATA = {"bert": (TEXTS, LABELS), "vit": (PIXELS, LABELS), "gemma": (TEXTS, None)}


@pytest.fixture(scope="module")
def presets(tmp_path_factory):
    folder, rng = tmp_path_factory.mktemp("presets"), np.random.default_rng(0)
    for make in (bert, vit, gemma):
        task = make()  # As initialised, the layers have too little effect on the loss.
        task.set_weights([w + rng.normal(0, 0.3, w.shape) for w in task.get_weights()])
        task.save_to_preset(str(folder / make.__name__))
    return folder


def load(folder):
    keras.backend.clear_session()
    keras.utils.set_random_seed(0)
    kinds = {"vit": models.ImageClassifier, "gemma": models.CausalLM}
    return kinds.get(folder.name, models.TextClassifier).from_preset(str(folder))


def in_place(task, method, **options):
    sam_optax.keras.enable(task, method, **options)
    return task


@pytest.fixture(params=["in_place", "wrapped"])
def way(request):
    return in_place if request.param == "in_place" else sam_optax.keras.SharpnessAware


def trained(task):
    return flat([w.numpy() for w in task.trainable_variables])


def by_hand(task, data, radii, optimizer, is_cheap=False):
    """For each radius, the weights after SAM on what the task's preprocessor makes of `data`."""
    batch = keras.utils.unpack_x_y_sample_weight(task.preprocessor(*data))
    fixed = [w.value for w in task.non_trainable_variables]

    @jax.jit
    @jax.grad
    def gradient(w, x, y, weight):
        return LOSS(y, task.stateless_call(w, fixed, x, training=True)[0], weight)

    def run(rho):
        w = [w.value for w in task.trainable_variables]
        state = optimizer.init(w)
        for t in range(EPOCHS):
            rows = slice(first_row(t), None, 2) if is_cheap else slice(None)
            g = gradient(w, *jax.tree.map(operator.itemgetter(rows), batch))
            g = gradient(optax.tree.add_scale(w, rho / np.linalg.norm(flat(g)), g), *batch)
            updates, state = optimizer.update(g, state, w)
            w = optax.apply_updates(w, updates)
        return flat(w)

    return [run(rho) for rho in radii]


def assert_is_sam(found, sam, plain):
    assert np.linalg.norm(sam - plain) > 1e-3
    assert np.linalg.norm(found - sam) < 0.01 * np.linalg.norm(plain - sam)


@pytest.mark.parametrize(("name", "lora"), [("vit", False), ("gemma", True)])
def test_raw_inputs_train_with_sam_and_the_preset_holds_the_result(
    way, name, lora, presets, tmp_path
):
    task, data = load(presets / name), DATA[name]
    trainer = way(task, sam_optax.sam(RHO))
    if lora:
        trainer.backbone.enable_lora(2)
    wanted = by_hand(task, data, (RHO, 0.0), optax.sgd(RATE))
    trainer.compile(optimizer=keras.optimizers.SGD(RATE))  # The loss is the task's default.
    trainer.fit(*data, epochs=EPOCHS, verbose=0)
    assert_is_sam(trained(task), *wanted)

    trainer.save_to_preset(str(tmp_path / name))
    again = load(tmp_path / name)
    np.testing.assert_allclose(
        again.predict(data[0], verbose=0), trainer.predict(data[0], verbose=0), atol=1e-5
    )
    if name == "gemma":
        for model in (trainer, again):
            model.compile(sampler="greedy")
        assert trainer.generate("a", max_length=6) == again.generate("a", max_length=6)


def test_a_cheap_ascent_cuts_the_preprocessed_batch(presets):
    task = load(presets / "bert")
    wanted = by_hand(task, DATA["bert"], (RHO, 0.0), optax.sgd(RATE), is_cheap=True)
    in_place(task, sam_optax.sam(RHO), ascent_fraction=0.5).compile(keras.optimizers.SGD(RATE))
    for _ in range(EPOCHS):  # The first climbs on rows 0 and 2, and the second on rows 1 and 3.
        task.train_on_batch(TEXTS, LABELS)
    assert_is_sam(trained(task), *wanted)


@pytest.mark.parametrize("name", ["bert", "gemma"])
def test_a_task_reports_its_losses_on_preprocessed_data(way, name, presets, monkeypatch):
    losses, report = [], sam_optax.report_losses
    monkeypatch.setattr(
        "sam_optax._keras.fit.report_losses",
        lambda state, *both: losses.append(both) or report(state, *both),
    )
    trainer = way(load(presets / name), sam_optax.sam("held_out"), ascent_fraction="auto")
    trainer.compile(optimizer=keras.optimizers.SGD(RATE))
    data = [np.array(x) for x in DATA[name] if x is not None]
    with pytest.raises(ValueError, match='rho="auto"'):
        trainer.fit(*data, verbose=0)
    logs = trainer.fit(*data, batch_size=2, validation_split=0.5, epochs=2, verbose=0).history
    assert logs["sam_reports"] == [0, 1]
    first_half = trainer.evaluate(*(x[:2] for x in data), verbose=0, return_dict=True)
    assert losses[-1] == pytest.approx((first_half["loss"], logs["val_loss"][-1]), rel=1e-5)


def test_at_radius_zero_a_task_as_it_comes_gives_what_it_gives_alone(presets):
    def run(wrap):
        task, (x, y) = load(presets / "bert"), DATA["bert"]
        trainer = wrap(task)
        options = {"validation_data": (x, y), "class_weight": {0: 2.0, 1: 1.0}, "verbose": 0}
        return {
            **trainer.fit(x, y, batch_size=2, epochs=2, **options).history,
            "evaluate": trainer.evaluate(x, y, verbose=0),
            "predict": trainer.predict(x, verbose=0),
            "batches": [trainer.train_on_batch(x, y), trainer.test_on_batch(x, y)],
            "batch": trainer.predict_on_batch(x),
            "weights": task.get_weights(),
        }

    wanted = run(lambda task: task)
    for way in (in_place, sam_optax.keras.SharpnessAware):
        found = run(functools.partial(way, method=sam_optax.sam(0.0)))
        assert list(found) == list(wanted)
        np.testing.assert_allclose(flat(found), flat(wanted), atol=2e-5)


def test_a_wrapper_that_is_not_compiled_takes_the_optimiser_and_loss_of_its_task(presets):
    def flat_loss(y, y_pred):
        return 0 * y_pred[:, 0]

    task, optimizer = load(presets / "bert"), keras.optimizers.SGD(1.0, weight_decay=0.5)
    optimizer.exclude_from_weight_decay(var_names=["bias"])
    task.compile(optimizer=optimizer, loss=flat_loss)
    wanted = [w.numpy() * (1 if w.name == "bias" else 0.5) for w in task.trainable_variables]
    sam_optax.keras.enable(task, sam_optax.sam("held_out"))  # The wrapper's own method holds.
    sam_optax.keras.SharpnessAware(task, sam_optax.sam(RHO)).fit(TEXTS, LABELS, verbose=0)
    np.testing.assert_allclose(trained(task), flat(wanted), atol=1e-6)


def test_a_backbone_is_refused_in_place_of_its_task(presets):
    with pytest.raises(TypeError, match="the model that you fit"):
        sam_optax.keras.enable(load(presets / "vit").backbone, sam_optax.sam(RHO))


def test_the_preprocessor_can_be_taken_off(way, presets):
    task = load(presets / "vit")
    trainer, wanted = way(task, sam_optax.sam(RHO)), task.predict(PIXELS, verbose=0)
    prepared = trainer.preprocessor(PIXELS)
    trainer.preprocessor = None
    np.testing.assert_allclose(trainer.predict(prepared, verbose=0), wanted, atol=1e-5)


@pytest.mark.parametrize("file", ["m.weights.h5", "orbax"])
def test_a_checkpoint_resumes_the_method(way, file, presets, tmp_path):
    def new():
        trainer = way(load(presets / "bert"), sam_optax.looksam(RHO, k=3))
        trainer.compile(optimizer=keras.optimizers.SGD(RATE, momentum=0.5))
        trainer.optimizer.build(trainer.trainable_variables)
        return trainer

    path, first = str(tmp_path / file), new()
    if file == "orbax":
        pytest.importorskip("orbax.checkpoint")
        callback = keras.callbacks.OrbaxCheckpoint(path)
    else:
        callback = keras.callbacks.ModelCheckpoint(path, save_weights_only=True)
    first.fit(TEXTS, LABELS, callbacks=[callback], verbose=0)
    first.fit(TEXTS, LABELS, verbose=0)  # This step reuses the direction that the first one saved.
    second = new()
    second.load_weights(path)
    second.fit(TEXTS, LABELS, verbose=0)
    np.testing.assert_allclose(trained(second), trained(first), atol=1e-6)


@pytest.mark.filterwarnings("ignore:Skipping variable loading", "ignore:`compile..` was not called")
def test_a_whole_saved_task_loads_with_its_preprocessor(way, presets, tmp_path):
    trainer, path = way(load(presets / "bert"), sam_optax.sam("auto")), tmp_path / "m.keras"
    trainer.fit(TEXTS, LABELS, callbacks=[keras.callbacks.ModelCheckpoint(path)], verbose=0)
    loaded = keras.saving.load_model(path)
    assert type(loaded) is models.BertTextClassifier
    np.testing.assert_allclose(
        loaded.predict(TEXTS, verbose=0), trainer.predict(TEXTS, verbose=0), atol=1e-6
    )
    fresh = way(load(presets / "bert"), sam_optax.sam("auto"))
    fresh.load_weights(path)
    np.testing.assert_array_equal(trained(fresh), trained(trainer))


def test_the_guide(presets, tmp_path, monkeypatch):
    (code,) = [x for x in blocks(DOCS / "guides" / "keras.md") if "import keras_hub" in x]
    code, count = re.subn(r'(?<=from_preset\()"\w+"', lambda _: repr(str(presets / "bert")), code)
    assert count == 1
    monkeypatch.chdir(tmp_path)
    setup, training = code.split("sam_optax.keras.enable")
    names = {"__name__": "docs_page", "keras": keras, "sam_optax": sam_optax}
    keras.utils.set_random_seed(0)
    exec(setup, names)
    task, data = names["task"], (names["reviews"], np.array(names["labels"]))
    # Adam's first steps see little but the signs of the gradients, so SGD takes its place.
    task.compile(optimizer=keras.optimizers.SGD(RATE))
    wanted = by_hand(task, data, (0.05, 0.0), optax.sgd(RATE))
    exec(f"sam_optax.keras.enable{training}", names)
    assert_is_sam(trained(task), *wanted)
    assert (tmp_path / "fine_tuned" / "task.json").exists()
