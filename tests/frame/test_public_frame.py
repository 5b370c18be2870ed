"""The frame's own promises, and the rules that keep the layers apart."""

import ast
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import sam_optax
from sam_optax import frame

ROOT = Path(__file__).parents[2]
LAYERS = [
    "_numerics",
    "_params",
    "_state",
    "_guards",
    "_ascents",
    "compression",
    "frame",
    "_methods",
    "_training",
]


def imports(path):
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import | ast.ImportFrom):
            start = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            names = (f"{start}{alias.name}".split(".") for alias in node.names)
            yield from (name[1:] for name in names if name[0] == "sam_optax" and name[1:])


def test_imports_point_one_way():
    for i, layer in enumerate(LAYERS):
        paths = [*(ROOT / "sam_optax").glob(f"{layer}/*.py"), *ROOT.glob(f"sam_optax/{layer}.py")]
        assert paths
        for path in paths:
            assert {name[0] for name in imports(path)} <= set(LAYERS[: i + 1]), path


def test_methods_and_benchmarks_use_nothing_private():
    for path in (ROOT / "sam_optax/_methods").glob("*.py"):
        assert {name[-1] for name in imports(path)} <= {
            "frame",
            "compression",
            *sam_optax.__all__,
        }, path
    for path in (ROOT / "benchmarks").rglob("*.py"):
        assert not any(part[0] == "_" for name in imports(path) for part in name), path


def run(tx, gradients):
    w, results = jnp.ones(2), []
    state = tx.init(w)
    for g in gradients:
        u, state = tx.update(jnp.asarray(g), state, w, grad_fn=lambda p, g=g: p * jnp.asarray(g))
        results.append(u)
    return results, state


def test_a_rule_that_hides_a_nan_can_spoil_neither_the_memory_nor_the_warning():
    def combine(g, g_s, memory, step):
        return jnp.nan_to_num(g_s), memory + g_s

    tx = frame.method(combine, 0.5, init=jnp.zeros_like)
    (good, bad), state = run(tx, [[1.0, 0.0], [np.nan, 1.0]])
    np.testing.assert_allclose([good, state.memory], [[1.5, 0]] * 2)
    assert np.isnan(bad).any()
    assert (type(state), state.age, state.num_second_grads) == (frame.MethodState, 1, 2)


@pytest.mark.parametrize(
    ("combine", "message"),
    [
        (lambda g, g_s, memory, step: g_s, r"the pair `\(u, memory\)`"),
        (lambda g, g_s, memory, step: (g_s, memory.sum()), "memory shaped like"),
    ],
)
def test_a_rule_s_wrong_result_is_named(combine, message):
    with pytest.raises((TypeError, ValueError), match=message):
        jax.eval_shape(lambda: run(frame.method(combine, init=jnp.zeros_like), [[1.0, 0.0]]))


def test_a_through_with_no_gradient_is_refused():
    tx = frame.method(lambda g, g_s, memory, _: (g_s, memory), through=lambda w, _: jnp.round(w))
    with pytest.raises(ValueError, match="straight-through"):
        run(tx, [[1.0, 0.0]])
