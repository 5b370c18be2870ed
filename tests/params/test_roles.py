"""Normalisation layers are known by every library's names, and stacked layers count one by one."""

import equinox as eqx
import flax.linen as nn
import haiku as hk
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx, traverse_util

import sam_optax
from tests.problem import flat

# Names that start with "+" are of normalisation layers.
CHECKPOINTS = {
    "BERT": {
        "+embeddings.LayerNorm.weight": (4,),
        "+embeddings.LayerNorm.bias": (4,),
        "+encoder.layer.0.output.LayerNorm.gamma": (4,),
        "+encoder.layer.0.output.LayerNorm.beta": (4,),
        "embeddings.word_embeddings.weight": (9, 4),
        "encoder.layer.0.output.dense.weight": (4, 4),
        "encoder.layer.0.output.dense.bias": (4,),
        "cls.predictions.bias": (9,),
    },
    "GPT-2": {
        "+h.0.ln_1.weight": (4,),
        "+h.0.ln_1.bias": (4,),
        "h.0.attn.bias": (1, 1, 3, 3),
        "h.0.attn.c_proj.weight": (4, 4),
        "h.0.attn.c_proj.bias": (4,),
    },
    "T5": {
        "+encoder.block.0.layer.0.layer_norm.weight": (4,),
        "encoder.block.0.layer.0.SelfAttention.q.weight": (4, 4),
        "encoder.block.0.layer.0.SelfAttention.relative_attention_bias.weight": (4, 2),
    },
    "ViT": {
        "+vit.encoder.layer.0.layernorm_before.weight": (4,),
        "+vit.encoder.layer.0.layernorm_before.bias": (4,),
        "vit.embeddings.cls_token": (1, 1, 4),
        "classifier.weight": (1, 4),
        "classifier.bias": (1,),
    },
    "ResNet": {
        "+layer2.0.downsample.1.weight": (4,),
        "+layer2.0.downsample.1.bias": (4,),
        "layer2.0.downsample.1.running_mean": (4,),
        "layer2.0.downsample.1.running_var": (4,),
        "layer2.0.downsample.1.num_batches_tracked": (),
        "layer2.0.downsample.0.weight": (4, 4, 1, 1),
    },
    "lookalikes": {
        "+stacked.norm.weight": (2, 4),
        "+norms.0.weight": (4,),
        "+ln_f.weight": (4,),
        "norm_projection.weight": (4, 4),
        "convnext_block.gamma": (4,),
        "prelu.weight": (4,),
    },
}


def chosen(params):
    pairs = jax.tree.leaves_with_path(sam_optax.normalization_mask(params))
    return {jax.tree_util.keystr(path, simple=True, separator=".") for path, x in pairs if x}


@pytest.mark.parametrize("shapes", CHECKPOINTS.values(), ids=CHECKPOINTS)
def test_hugging_face_names(shapes):
    params = {name.lstrip("+"): np.ones(shape) for name, shape in shapes.items()}
    wanted = {name[1:] for name in shapes if name[0] == "+"}
    assert chosen(params) == chosen(traverse_util.unflatten_dict(params, sep=".")) == wanted


def test_haiku_and_equinox():
    net = hk.transform(lambda x: hk.LayerNorm(-1, True, True, name="n")(hk.Linear(4)(x)))
    assert chosen(jax.eval_shape(net.init, jax.random.key(0), np.ones(4))) == {
        "n.scale",
        "n.offset",
    }
    layers = [eqx.nn.Linear(4, 4, key=jax.random.key(0)), eqx.nn.LayerNorm(4)]
    assert chosen(layers) == {"1.weight", "1.bias"}


class Layer(nn.Module):
    @nn.compact
    def __call__(self, x, _):
        shift = self.param("shift", nn.initializers.normal(1.0), (4,))
        return x + jnp.tanh(nn.Dense(4)(nn.LayerNorm()(x)) + shift), None


def scanned_linen():
    model = nn.scan(Layer, variable_axes={"params": 0}, split_rngs={"params": True}, length=3)()
    return model.init(jax.random.key(0), jnp.ones(4), None), lambda p, x: model.apply(p, x, None)[0]


def mapped_nnx():
    def make(key):
        return nnx.Sequential(nnx.Linear(4, 4, rngs=nnx.Rngs(key)), jnp.tanh)

    graph, state = nnx.split(nnx.vmap(make)(jax.random.split(jax.random.key(0), 3)))
    run = nnx.scan(lambda x, layer: layer(x), in_axes=(nnx.Carry, 0), out_axes=nnx.Carry)
    return state, lambda p, x: run(x, nnx.merge(graph, p))


@pytest.mark.parametrize(
    ("build", "method"),
    [
        (scanned_linen, sam_optax.asam),
        (scanned_linen, sam_optax.look_layer_sam),
        (mapped_nnx, sam_optax.look_layer_sam),
    ],
)
def test_stacked_layers_act_as_if_kept_apart(build, method):
    (layers, apply), x = build(), jax.random.normal(jax.random.key(1), (5, 4))
    together = {"layers": layers, "head": jnp.arange(4.0)}

    def loss(params):
        return jnp.mean((apply(params["layers"], x) @ params["head"]) ** 2)

    def join(params):
        return {**params, "layers": jax.tree.map(lambda *x: jnp.stack(x), *params["layers"])}

    def u(params, loss, **options):
        tx = method(0.3, **options)
        return jax.jit(lambda p: tx.update(None, tx.init(p), p, value_fn=loss)[0])(params)

    apart = {**together, "layers": [jax.tree.map(lambda w, i=i: w[i], layers) for i in range(3)]}
    wanted = flat(join(u(apart, lambda p: loss(join(p)))))
    found = flat(u(together, loss, stacked={"layers": True, "head": False}))
    np.testing.assert_allclose(found, wanted, rtol=1e-4, atol=1e-5)
    assert abs(flat(u(together, loss)) - wanted).max() > 1e-2


def test_a_tree_of_stacks_alone_against_numpy():
    g, w = np.random.default_rng(0).normal(size=(2, 3, 5)) * [[1e-3], [1], [0]]
    ascent = sam_optax.layerwise_ascent(stacked=True)
    ratios = np.linalg.norm(w[:2], axis=1) / np.linalg.norm(g[:2], axis=1)
    wanted = np.append(ratios, 0)[:, None] * g / np.linalg.norm(g)
    np.testing.assert_allclose(ascent.update(g, optax.EmptyState(), w)[0], wanted, rtol=1e-5)
    on_second_axis = sam_optax.layerwise_ascent(stacked=1).update(g.T, optax.EmptyState(), w.T)[0]
    np.testing.assert_allclose(on_second_axis.T, wanted, rtol=1e-5)
    with pytest.raises(ValueError, match="selects the scalar"):
        ascent.update(1.0, optax.EmptyState(), 1.0)
