"""The counting of compiled text, on programs small enough to count in the head. Needs no CUDA."""

import json

import jax
import numpy as np
import optax
import pytest
from jax.flatten_util import ravel_pytree

from benchmarks.gpu import __main__ as command
from benchmarks.gpu import count_tables, counts, models, plain
from benchmarks.gpu.arms import ARMS

LEAVES = [100, 10]


def count(entry, **computations):
    def block(header, body):
        lines = [f"  {line.strip()}" for line in body.strip().splitlines()]
        return "\n".join([f"{header} (x: f32[]) -> f32[] {{", *lines, "}\n"])

    blocks = [block(f"%{name}", body) for name, body in computations.items()]
    return counts.count("\n".join(["HloModule m\n", *blocks, block("ENTRY %main", entry)]), LEAVES)


def test_names_for_memory_are_free_and_a_tuple_is_the_sum_of_its_arrays():
    found = count(
        """%w = f32[10,10]{1,0} parameter(0)
        %flat = f32[100]{0} bitcast(%w)
        %f = (bf16[100]{0}, /*index=1*/pred[]) fusion(%flat), kind=kInput, calls=%body
        %half = bf16[100]{0} get-tuple-element(%f), index=0
        ROOT %out = (bf16[100]{0}) tuple(%half), metadata={op_name="jit(f)/add(x)"}""",
        body="""%p = f32[100]{0} parameter(0)
        %a = bf16[100]{0} convert(%p)
        %b = pred[] reduce(%p), dimensions={0}
        ROOT %t = (bf16[100]{0}, pred[]) tuple(%a, %b)""",
    )
    assert found == {"outside": {"kernels": 1, "traffic": 400 + 200 + 1}}


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        ("ROOT %r = f32[10]{0} slice(%p), slice={[0:10]}", 40 + 40),
        ("%b = f32[10,10] bitcast(%p)\nROOT %r = f32[1,10] dynamic-slice(%b, %i)", 40 + 4 + 40),
        ("%s = f32[10] slice(%p)\nROOT %r = f32[100] concatenate(%s, %p)", 400 + 400),
        ("ROOT %r = f32[100]{0} dynamic-update-slice(%p, %u, %i)", 40 + 4 + 40),
        ("ROOT %r = f32[100]{0} scatter(%p, %i, %u), to_apply=%add", 40 + 4 + 40 + 40),
    ],
    ids=["slice", "slice of a bitcast", "slice and whole", "in place", "scatter"],
)
def test_a_fusion_moves_only_the_parts_that_it_touches(body, expected):
    inputs = (
        "%p = f32[100]{0} parameter(0)\n%u = f32[10]{0} parameter(1)\n%i = s32[] parameter(2)\n"
    )
    entry = inputs + "ROOT %f = f32[100]{0} fusion(%p, %u, %i), kind=kLoop, calls=%body"
    assert count(entry, body=inputs + body)["outside"]["traffic"] == expected


@pytest.mark.parametrize(
    "product",
    [
        '(bf16[2,5]{1,0}, s8[999]{0}) custom-call(%a, %b), custom_call_target="__cublas$lt$matmul"'
        ', backend_config={"lhs_contracting_dimensions":["1"],"rhs_contracting_dimensions":["0"]}',
        "bf16[2,5]{1,0} dot(%a, %b), lhs_contracting_dims={1}, rhs_contracting_dims={0}",
    ],
    ids=["cuBLAS", "dot"],
)
def test_a_matrix_product_is_arithmetic_and_not_traffic(product):
    found = count(f"%a = bf16[2,3] parameter(0)\n%b = bf16[3,5] parameter(1)\nROOT %c = {product}")
    assert found == {"outside": {"kernels": 1, "operations": 2 * 2 * 3 * 5}}


@pytest.mark.parametrize(
    "branches",
    ["branch_computations={%dear, %cheap}", "true_computation=%dear, false_computation=%cheap"],
)
def test_each_branch_is_counted_apart_with_its_copies_of_leaves(branches):
    found = count(
        f"""%w = f32[100] parameter(0)
        %due = pred[] compare(%w, %w)
        ROOT %c = f32[100] conditional(%due, %w, %w), {branches}""",
        cheap="%p = f32[7] parameter(0)\nROOT %q = f32[7] copy(%p)",
        dear="%p = f32[100] parameter(0)\nROOT %q = f32[100] fusion(%p), calls=%copying",
        copying="%p = f32[100] parameter(0)\nROOT %q = f32[100] copy(%p)",
    )
    assert found == {
        "outside": {"kernels": 1, "traffic": 401},
        "cheaper branch": {"kernels": 1, "traffic": 56},
        "dearer branch": {"kernels": 1, "traffic": 800, "copies": 1},
    }


def test_a_collective_counts_once_and_scalars_apart():
    found = count(
        """%w = f32[100] parameter(0)
        %sums = f32[6] parameter(1)
        %a = ((f32[100]), f32[100]) all-reduce-start(%w), to_apply=%add
        %b = f32[100] all-reduce-done(%a)
        %c = f32[6] all-reduce(%sums), to_apply=%add
        %d = (f32[800], f32[800]) all-gather(%w, %b), dimensions={0}
        %e = ((f32[100]), f32[10]) async-start(%w), calls=%wrapped
        ROOT %f = f32[10] async-done(%e)""",
        wrapped="%p = f32[100] parameter(0)\nROOT %q = f32[10] reduce-scatter(%p)",
    )
    kinds = "all-reduce", "scalar all-reduce", "all-gather", "reduce-scatter"
    assert found["outside"] == dict.fromkeys(kinds, 1) | {"gathered": 200}


@pytest.mark.parametrize(
    ("line", "message"), [("ROOT %l = f32[] while(%w), body=%b", "loop"), ("what", "Cannot read")]
)
def test_what_cannot_be_counted_is_refused(line, message):
    with pytest.raises(ValueError, match=message):
        count(f"%w = f32[] parameter(0)\n{line}")


@pytest.mark.parametrize("name", ["sam", "counter", "momentum"])
def test_a_plain_formula_trains_as_ours_does(name, monkeypatch):
    monkeypatch.setattr(models, "COMPUTE", np.float32)
    model, draw = models.residual_blocks(1, 2, 16), np.random.default_rng(0).standard_normal
    start, batch = jax.tree.map(lambda x: np.float32(draw(x.shape)), (model.params, model.batch))

    def moved(step):
        apply, carry = jax.jit(step.apply, static_argnums=0), (start, step.init(start))
        for _ in range(plain.PERIOD + 2):
            carry = apply(model.loss, *carry, batch)
        # Adam's weights hardly show the size of a gradient, but its first moment does.
        return ravel_pytree((carry[0], optax.tree.get(carry[1], "mu")))[0]

    ours = moved(ARMS[name].ours)
    np.testing.assert_allclose(ours, moved(ARMS[name].plain), atol=2e-5, rtol=1e-5)
    assert np.abs(ours - moved(ARMS["adamw"].ours)).max() > 1e-3


def test_saved_counts_become_tables_and_bounds(tmp_path):
    def arm(milliseconds):
        operations = count_tables.CARDS["H100"].operations_per_second * milliseconds / 1000
        outside = {"kernels": 7, "traffic": 1000, "operations": operations}
        return {"peak": 900 * milliseconds, "outside": outside}

    ours = {name: arm(2 if name in ("sam", "refresh") else 1) for name in ARMS}
    alone = {"card": "H100", "model": "m", "layout": "one", "tokens": 64, "title": "M"}
    alone |= {"parameters": 100, "leaves": 1, "ours": ours, "plain": {"sam": arm(2)}}
    path = tmp_path / "counts.json"
    assert "No counts" in count_tables.published(path)["kernels"]
    path.write_text(json.dumps({"jax": "1", "settings": [alone, alone | {"layout": "fsdp"}]}))
    tables = count_tables.published(path)
    assert "| `sam` | 7, 2.5, 4.5 | 7, 2.5, 4.5 |" in tables["kernels"]
    assert "| LookSAM-5 | 2.00 |\n| `momentum_sam` | 1.00 |" in tables["memory"]
    assert "| H100 | 64 | 1.00 | +1.00 (2.00 ×) | +0.20 (1.20 ×) |" in tables["bounds"]
    assert "eight H100s under FSDP" in tables["collectives"]


@pytest.mark.parametrize(
    ("flags", "message"), [(["--tokens", "100"], "multiples of 64"), ([], "jax[cuda12]")]
)
def test_the_command_says_what_to_change(flags, message, monkeypatch, capsys):
    monkeypatch.setattr(command, "has_compiler", lambda: False)
    with pytest.raises(SystemExit):
        command.main(flags)
    assert message in capsys.readouterr().err
