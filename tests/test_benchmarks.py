"""Each benchmark of speed runs, at its smallest. No test here judges a time."""

import importlib
import re

import pytest
import torch

from mlip_muon.potential import ModelConfig, Potential

TIMING = r"(\d+\.\d\d) ± \d+\.\d\d"


@pytest.fixture
def run(monkeypatch, capsys):
    def run(name, options):
        """All that it prints, and the rows of its table by the names of the columns."""
        monkeypatch.setattr("sys.argv", [name, *options.split()])
        importlib.import_module(f"benchmarks.{name}").main()
        printed = capsys.readouterr().out
        head, *rows = (x.split(" | ") for x in re.findall(r"(?m)^\| (.*) \|$", printed))
        return printed, [dict(zip(head, row, strict=True)) for row in rows]

    return run


def milliseconds(cell):
    return float(re.fullmatch(TIMING, cell)[1])


def test_step(run):
    soaps = ["heavyball-soap", "pytorch_optimizer-soap"]
    names = ["nequip", "nequip-float32", "torch", "heavyball-eager", "adamw", "ours", "auto"]
    names += [*soaps, "soap", "soap-orthogonal"]
    printed, rows = run(
        "step", f"--device cpu --models tiny --rounds 2 --contenders {' '.join(names)}"
    )
    assert [row["optimizer"] for row in rows] == [*names, "floor of ours", "floor of auto"]
    times = {row["optimizer"]: milliseconds(row["ms"]) for row in rows}
    assert all(int(row["kernels"]) > 0 for row in rows[:-2])
    ratio = float(re.search(r"(?m)^auto: (\S+)× the speed of the fastest", printed)[1])
    assert ratio == pytest.approx(min(map(times.get, soaps)) / times["auto"], rel=0.05, abs=0.06)


def test_large(run):
    options = "--device cpu --width 2 --elements 2 --cells 1 --processes 2 --rounds 2"
    printed, rows = run("large", options)
    model = Potential(ModelConfig(layers=4, width=2, radial_width=64), [28, 29])
    assert f"{sum(p.numel() for p in model.parameters()):,} weights" in printed
    ours, peers = ["auto", "auto, one of 2", "adamw"], ["heavyball-soap", "pytorch_optimizer-soap"]
    assert [row["step"] for row in rows] == [*ours, *peers, "floor", "training on 4 atoms"]
    assert all(milliseconds(row["ms"]) > 0 for row in rows)
    assert not torch.distributed.is_initialized()


def test_training(run):
    options = "--device cpu --batch-size 1 --modes eager --rules auto --rounds 2"
    _, rows = run("training", f"{options} --layers 1 --width 2")
    assert [row["contender"] for row in rows] == ["NequIP, adamw, eager", "ours, auto, eager"]
    for row in rows:  # a frame has 16 atoms
        expected = 16e3 / milliseconds(row["ms a step"])
        assert float(row["atoms/s"]) == pytest.approx(expected, rel=0.01, abs=1)


def test_dynamics(run):
    _, rows = run(
        "dynamics", "--device cpu --cells 1 --modes eager --rounds 2 --layers 1 --width 2"
    )
    assert [row["calculator"] for row in rows] == ["ours, eager", "NequIP, eager"]
    for row in rows:
        assert row["atoms"] == "8"
        assert float(row["steps/s"]) == pytest.approx(1e3 / milliseconds(row["ms a step"]), 0.02)


def test_data(run):
    _, (row,) = run("data", "--frames 10")
    assert row["frames of 16 atoms"] == "10"
    assert 100 < int(row["peak memory, MiB"]) < 100_000  # torch alone takes more than the first
