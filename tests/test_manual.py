"""The examples, the code in the docs, and installation."""

import os
import re
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

from mlip_muon.cli.options import read_file
from mlip_muon.training import TrainConfig
from tests.conftest import ROOT

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")), *ROOT.glob("models/*.md")]


def python(*arguments, cwd, **variables):
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    environment = os.environ | {"PATH": path} | variables
    done = subprocess.run(
        [sys.executable, *arguments], cwd=cwd, env=environment, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr[-3000:]
    return done.stdout


def figures(name, cwd):
    return [
        float(x)
        for x in re.findall(r"(?:: |loss )(\d+\.\d+)", python(ROOT / "examples" / name, cwd=cwd))
    ]


def test_the_pipeline_example(tmp_path):
    error, drift = figures("train_with_ase.py", tmp_path)
    assert error < 0.1 and drift < 1e-3


def test_the_own_model_example(tmp_path):
    first, _, last = figures("own_model.py", tmp_path)
    assert last < 0.1 * first


def test_the_dynamics_example(tmp_path):
    relaxed, drift, compressed = figures("dynamics.py", tmp_path)
    assert relaxed == pytest.approx(5.47, rel=0.005) and drift < 0.1
    assert compressed == pytest.approx(relaxed * (1 - 5 / 89 / 3), rel=0.007)


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text(encoding="utf-8"), re.DOTALL)


@pytest.mark.parametrize("page", [p for p in PAGES if blocks(p, "python")], ids=lambda p: p.name)
def test_the_code_of_a_page_runs(page, alloy_file, tmp_path):
    shutil.copy(alloy_file, tmp_path / "train.xyz")
    (tmp_path / "models").symlink_to(ROOT / "models")
    given = "import torch\nmodel = torch.nn.Linear(3, 3)\n" if page.name == "README.md" else ""
    python("-c", given + "\n".join(blocks(page, "python")), cwd=tmp_path)


def anchors(page):
    """Of its headings, as GitHub makes them."""
    headings = re.findall(r"(?m)^#+ (.*)", page.read_text(encoding="utf-8"))
    return {re.sub(r"[^\w -]", "", x.lower()).replace(" ", "-") for x in headings}


def test_links_lead_somewhere():
    for page in [*PAGES, ROOT / "CHANGELOG.md"]:
        for link in re.findall(r"\]\((?!https:)([^)]+)", page.read_text(encoding="utf-8")):
            name, _, anchor = link.partition("#")
            target = page.parent / name if name else page
            assert target.exists() and (not anchor or anchor in anchors(target)), (page.name, link)


def test_configurations_are_valid(tmp_path):
    (tmp_path / "a.yaml").write_text(*blocks(ROOT / "docs/training.md", "yaml"))
    assert read_file(tmp_path / "a.yaml", TrainConfig)["minutes"] > 1
    for path in ROOT.glob("models/*.yaml"):
        assert read_file(path, TrainConfig)["epochs"] > 1


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_it_trains_when_installed_elsewhere(source, alloy_file, tmp_path):
    if source == "wheel":
        python("-m", "build", "--no-isolation", "--wheel", "--outdir", tmp_path, ROOT, cwd=tmp_path)
        (target,) = tmp_path.glob("*.whl")
        names = zipfile.ZipFile(target).namelist()
        assert "mlip_muon/kernels/convolution.cpp" in names and all(
            x.startswith("mlip_muon") for x in names
        )
    elif (ROOT / ".git").exists():
        target = f"git+{ROOT.as_uri()}"
    else:
        pytest.skip("this is not a git checkout")
    python(
        "-m",
        "pip",
        "install",
        "--no-deps",
        "--no-build-isolation",
        "--target",
        "site",
        target,
        cwd=tmp_path,
    )
    code = "import mlip_muon.cli as c, sys; print(c.__file__); sys.exit(c.main())"
    words = ["train", alloy_file, "--out", "run", "--epochs", "1", "--model.width", "4"]
    printed = python("-c", code, *words, cwd=tmp_path, PYTHONPATH=str(tmp_path / "site"))
    assert printed.startswith(str(tmp_path)) and (tmp_path / "run/model.safetensors").exists()
