import json
from pathlib import Path

import jax
import pytest

from benchmarks import accelerator
from benchmarks.gpu import time_tables, timed_steps

CPU = {"hardware": "A CPU", "platform": "cpu", "versions": {"jax": "1.0"}}


@pytest.fixture
def on_a_cpu(monkeypatch):
    monkeypatch.setattr(accelerator, "isolated", lambda function, *args: function(*args))
    monkeypatch.setattr(accelerator, "describe_machine", lambda: CPU)


@pytest.mark.parametrize(("name", "millions"), [("wrn", 36.5), ("vit", 86.6)])
def test_full_size_models_have_their_published_sizes(name, millions):
    params, _, _ = jax.eval_shape(timed_steps.FULL[name].init)
    assert sum(x.size for x in jax.tree.leaves(params)) / 1e6 == pytest.approx(millions, abs=0.1)


def test_verdict_names_a_miss_and_is_given_on_a_gpu_only():
    ratios = {"base": 1, "sam": 2.0, "looksam, counter": 1.3, "looksam, static": 1.2}
    ratios |= {"recommended call": 1.26}
    part = {"arms": {name: {"step_seconds": [ratio] * 3} for name, ratio in ratios.items()}}
    lines = time_tables.verdict(part, "gpu", False).splitlines()
    assert [line.split()[-1] for line in lines] == ["met", "MISSED", "met", "MISSED"]
    assert time_tables.verdict(part, "cpu", True).startswith("No verdict")


def test_full_size_is_refused_on_a_cpu(on_a_cpu, capsys):
    with pytest.raises(SystemExit):
        accelerator.main([])
    assert "pass --small" in capsys.readouterr().err


def test_a_batch_too_small_for_the_cheap_ascent_is_refused(on_a_cpu, capsys):
    with pytest.raises(SystemExit):
        accelerator.main(["--small", "--batch-size", "16"])
    assert "at least 32" in capsys.readouterr().err


@pytest.mark.filterwarnings("error::sam_optax.SAMWarning")  # As when it is run as a command.
def test_parts_add_up_in_one_file_that_the_docs_are_built_from(on_a_cpu, tmp_path, monkeypatch):
    assert "Nothing has been timed" in time_tables.sections(tmp_path)
    command = ["--small", "--rounds", "2", "--results", str(tmp_path / "a.json"), "--parts"]
    monkeypatch.setattr(timed_steps, "ARMS", ("base", "sam"))
    accelerator.main([*command, "mlp"])
    failure = {"passed": False, "summary": "1 failed"}
    monkeypatch.setattr(accelerator, "run_tests", lambda *_: failure)
    with pytest.raises(SystemExit, match="1"):
        accelerator.main([*command, "test-methods"])
    page = time_tables.sections(tmp_path)
    assert all(text in page for text in ("### A CPU", "jax 1.0", "| sam |", "1 failed"))

    monkeypatch.setitem(CPU, "hardware", "Another CPU")
    with pytest.raises(SystemExit, match="2"):
        accelerator.main([*command, "mlp"])
    assert json.loads((tmp_path / "a.json").read_text())["hardware"] == "A CPU"


def test_every_test_that_can_run_on_a_device_is_in_a_part():
    root = Path(__file__).parents[2]
    listed = [path for paths in accelerator.TESTS.values() for path in paths]
    assert all((root / path).exists() for path in listed)
    left_out = ["tests/gpu_compiler", "tests/trainers", "tests/test_docs.py"]
    covered = [root / path for path in [*listed, *left_out]]
    for path in root.glob("tests/**/test_*.py"):
        assert any(map(path.is_relative_to, covered)), f"Add {path} to `accelerator.TESTS`."


def test_a_model_whose_import_fails_is_skipped_and_the_rest_runs(on_a_cpu, monkeypatch, capsys):
    def broken(*_):
        raise ImportError("no flax today")

    monkeypatch.setattr(accelerator, "time_model", broken)
    monkeypatch.setattr(accelerator, "run_tests", lambda *_: {"summary": "3 passed"})
    accelerator.main(["--small", "--parts", "mlp", "test-methods"])
    printed = capsys.readouterr().out
    assert "Skipped mlp, since an import failed: no flax today" in printed
    assert "3 passed" in printed


@pytest.mark.thorough
@pytest.mark.parametrize("error", ["ModuleNotFoundError", "ImportError"])
def test_a_file_that_lacks_a_package_is_skipped_by_name(error, tmp_path, monkeypatch, capsys):
    (tmp_path / "equinox.py").write_text(f"raise {error}(name='equinox')")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    assert accelerator.run_tests(["tests/frame/test_equinox.py"], False)["passed"]
    assert "test_equinox.py needs equinox" in capsys.readouterr().out
