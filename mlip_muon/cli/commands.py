"""The subcommands. Each imports what it needs, so that the others start quickly."""

import json
import logging
import os
import re
import sys
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from mlip_muon.allocator import keep_freed_memory
from mlip_muon.cli.options import Parser, add_options, build, read_file
from mlip_muon.errors import InputError, nearest
from mlip_muon.tables import table

# torch has no class for it on a CPU.
OUT_OF_MEMORY = re.compile("can't allocate memory|out of memory|bad_alloc")
LENGTHS = ("minutes", "epochs")


def _train(parser: Parser, words: Sequence[str]) -> None:
    """Train a potential on labelled structures."""
    started = time.monotonic()  # the imports take seconds
    from mlip_muon.training import TrainConfig, train

    parser.add_argument("data", nargs="+", help="Files that ASE can read.")
    parser.add_argument("--out", required=True, help="The directory of the run.")
    parser.add_argument("--config", help="A YAML file of the options below. Flags override it.")
    parser.add_argument("--resume", action="store_true", help="Continue the run in --out.")
    parser.add_argument("--overwrite", action="store_true", help="Replace the run in --out.")
    parser.add_argument(
        "--extend",
        action="store_true",
        help="Go on from the finished run in --out, with more time or more frames.",
    )
    add_options(parser, TrainConfig)
    flags = parser.read(words)
    stored, options = Path(flags.out, "config.yaml"), {}
    if (flags.resume or flags.extend) and stored.is_file():
        options = read_file(stored, TrainConfig)
    if flags.extend:
        anew = ["epochs", "compile", "averaging", *["lr"] * (options.get("optimizer") == "auto")]
        options = {k: x for k, x in options.items() if k not in anew}
    from_file = read_file(Path(flags.config), TrainConfig) if flags.config else {}
    options = _yielding_to(flags, _yielding_to(from_file, options) | from_file)
    how = {name: flags[name] for name in ("resume", "overwrite", "extend")}
    train(flags.data, flags.out, build(TrainConfig, flags, options), started=started, **how)


def _yielding_to(later: Any, options: dict[str, Any]) -> dict[str, Any]:
    """A length in either form overrides an earlier one in the other."""
    outdated = [*LENGTHS] if any(later.get(name) is not None for name in LENGTHS) else []
    if options.get("optimizer") == "auto" and (later.get("optimizer") or "auto").lower() != "auto":
        outdated.append("lr")  # Auto's is a multiplier, and no learning rate
    return {k: x for k, x in options.items() if k not in outdated}


def _evaluate(parser: Parser, words: Sequence[str]) -> None:
    """Print a model's errors on labelled structures."""
    from mlip_muon.data import ReadConfig
    from mlip_muon.potential import load_potential
    from mlip_muon.potential.bars import bars_path, load_bars
    from mlip_muon.potential.device import choose_device
    from mlip_muon.training.bars import verdict
    from mlip_muon.training.metrics import error_table
    from mlip_muon.training.report import detail_tables, evaluate

    parser.add_argument("model", help="A model.safetensors.")
    parser.add_argument("data", nargs="+", help="Files that ASE can read.")
    parser.add_argument("--json", action="store_true", help="Print one JSON object, in eV and Å.")
    parser.add_argument(
        "--details",
        action="store_true",
        help="With --json, add each config_type and element, and the error bars.",
    )
    parser.add_argument("--predictions", help="Write them to this new extended XYZ file.")
    parser.add_argument("--plot", help="Draw how well the error bars hold into this .png.")
    parser.add_argument("--device", default="auto", help="cpu, cuda, cuda:N or auto.")
    add_options(parser, ReadConfig)
    flags = parser.read(words)
    model = load_potential(flags.model).to(choose_device(flags.device)).fuse()
    config, details = build(ReadConfig, flags), flags.details or not flags.json
    beside = bars_path(flags.model)
    bars = load_bars(beside, model) if flags.plot or (details and beside.exists()) else None
    options = {"predictions": flags.predictions, "error_bars": bars, "plot": flags.plot}
    found = evaluate(model, flags.data, config, details=details, **options)
    if flags.json:
        print(json.dumps(found))
    else:
        print(f"{found['frames']} frames\n{error_table({'': found})}{detail_tables(found)}")
        if "error_bars" in found:
            print(f"\n{verdict(found['error_bars'])}")


def _check(parser: Parser, words: Sequence[str]) -> int:
    """Relax a structure, and show its lattice, stiffness, vibrations and a hot run."""
    from mlip_muon.calculator import PotentialCalculator
    from mlip_muon.check import as_text, check, draw
    from mlip_muon.check.report import STEPS, SUPERCELL, TEMPERATURE
    from mlip_muon.potential import load_potential
    from mlip_muon.potential.bars import bars_path, load_bars
    from mlip_muon.potential.device import choose_device
    from mlip_muon.training.plots import check_plot

    parser.add_argument("model", help="A model.safetensors.")
    parser.add_argument("structure", help="A crystal or a molecule that ASE can read, in Å.")
    parser.add_argument("--temperature", type=float, default=TEMPERATURE, help="Of the run, in K.")
    parser.add_argument("--steps", type=int, default=STEPS, help="Of the run.")
    parser.add_argument(
        "--supercell",
        type=float,
        default=SUPERCELL,
        help="Its least edge in Å, for a crystal's phonons and run.",
    )
    parser.add_argument("--plot", default="check.png", help="The figure to write.")
    parser.add_argument("--device", default="auto", help="cpu, cuda, cuda:N or auto.")
    flags = parser.read(words)
    check_plot(Path(flags.plot))
    device, beside = choose_device(flags.device), bars_path(flags.model)
    model = load_potential(flags.model).to(device).fuse()
    report = check(
        flags.structure,
        PotentialCalculator(model, device),
        error_bars=load_bars(beside, model) if beside.exists() else None,
        temperature=flags.temperature,
        steps=flags.steps,
        supercell=flags.supercell,
    )
    print(as_text(report))
    draw({flags.model: report}, flags.plot)
    print(f"Wrote {flags.plot}.")
    return 1 if report.problems else 0


def _distill(parser: Parser, words: Sequence[str]) -> int:
    """Train a fast potential on the labels of a slow one."""
    started = time.monotonic()
    from mlip_muon.distillation import DistillConfig, distill
    from mlip_muon.distillation.directory import Directory

    parser.add_argument("structures", nargs="*", help="Files that ASE can read, in Å.")
    parser.add_argument("--teacher", help="PACKAGE:NAME, PACKAGE:FILE or a model.safetensors.")
    parser.add_argument("--data", nargs="+", help="Labelled frames to fine-tune the teacher on.")
    parser.add_argument("--out", required=True, help="The directory of the run.")
    parser.add_argument("--resume", action="store_true", help="Continue the run in --out.")
    add_options(parser, DistillConfig)
    flags = parser.read(words)
    stored = (Directory(Path(flags.out)).inspect(flags.resume) or {}).get("options", {})
    if not (teacher := flags.teacher or stored.get("teacher")):
        raise InputError("no teacher is named. Give one, such as --teacher sevennet:7net-0.")
    config, how = build(DistillConfig, flags, stored), {"resume": flags.resume, "started": started}
    report = distill(flags.structures, teacher, flags.out, config, data=flags.data, **how)
    print(f"\n{report.as_text()}\nWrote model.safetensors and report.png into {flags.out}.")
    return 1 if report.problems else 0


def _select(parser: Parser, words: Sequence[str]) -> None:
    """Write the frames to label next: uncertain, and unlike each other."""
    from mlip_muon.potential import load_potential
    from mlip_muon.potential.bars import bars_path, load_bars
    from mlip_muon.potential.device import choose_device
    from mlip_muon.training.candidates import write_selection

    parser.add_argument("model", help="A model.safetensors, with its error bars beside it.")
    parser.add_argument("candidates", nargs="+", help="Files that ASE can read, in Å.")
    parser.add_argument("--count", type=int, required=True, help="How many frames to choose.")
    parser.add_argument("--out", required=True, help="The new extended XYZ file.")
    parser.add_argument("--device", default="auto", help="cpu, cuda, cuda:N or auto.")
    flags = parser.read(words)
    model = load_potential(flags.model).to(choose_device(flags.device)).fuse()
    bars = load_bars(bars_path(flags.model), model)
    pool = write_selection(bars, flags.candidates, flags.count, flags.out, model.config.cutoff)
    print(f"Wrote {flags.count} of {pool} frames to {flags.out}.")


def _refresh(parser: Parser, words: Sequence[str]) -> None:
    """Give a stored model today's limits and error bars, and leave its weights."""
    from mlip_muon.data import ReadConfig
    from mlip_muon.potential.bars import bars_path
    from mlip_muon.training.refresh import refresh

    parser.add_argument("model", help="A model.safetensors, which stays as it is.")
    parser.add_argument("data", nargs="+", help="All the files that it was trained on.")
    parser.add_argument(
        "--validation",
        nargs="+",
        required=True,
        help="Files of frames with forces that it was not trained on.",
    )
    parser.add_argument("--out", required=True, help="The new .safetensors.")
    parser.add_argument("--device", default="auto", help="cpu, cuda, cuda:N or auto.")
    add_options(parser, ReadConfig)
    flags = parser.read(words)
    files = flags.model, flags.data, flags.validation, Path(flags.out)
    refresh(*files, build(ReadConfig, flags), flags.device)
    print(f"Wrote {flags.out} and {bars_path(flags.out)}.")


def _compare(parser: Parser, words: Sequence[str]) -> None:
    """Train with Auto and with AdamW for equal times, and plot their errors."""
    from mlip_muon.training import TrainConfig
    from mlip_muon.training.compare import FIXED, compare

    parser.add_argument("data", nargs="+", help="Files that ASE can read.")
    parser.add_argument(
        "--minutes", type=float, default=5.0, help="Of training, for all four runs."
    )
    parser.add_argument("--out", default="compare.png", help="The plot to write.")
    parser.add_argument("--config", help="A YAML file as for train. The flags below count in it.")
    add_options(parser, TrainConfig, without=FIXED)
    flags = parser.read(words)
    from_file = read_file(Path(flags.config), TrainConfig) if flags.config else {}
    config = build(TrainConfig, flags, {k: x for k, x in from_file.items() if k not in FIXED})
    print(compare(flags.data, config, flags.minutes, Path(flags.out)))


def _inspect(parser: Parser, words: Sequence[str]) -> None:
    """Show what is read from data files, or what a model is."""
    from mlip_muon.data import ReadConfig
    from mlip_muon.data.summary import summarise

    parser.add_argument("data", nargs="+", help="Files that ASE can read, or one model.")
    parser.add_argument("--json", action="store_true", help="Print one JSON object, in eV and Å.")
    add_options(parser, ReadConfig)
    flags = parser.read(words)
    if any(Path(x).suffix in (".safetensors", ".pt", ".pt2") for x in flags.data):
        _inspect_model(flags.data, flags.json)
        return
    found = summarise(flags.data, build(ReadConfig, flags))
    if flags.json:
        print(json.dumps(found))
        return
    print(f"{found['frames']} frames, {found['atoms']} atoms of {', '.join(found['elements'])}")
    for kind, unit in ("energy", "eV"), ("forces", "eV/Å"), ("stress", "eV/Å³"):
        line = "{frames} frames, from {key}; mean {mean:.6g}, rms {rms:.6g} " + unit
        print(f"{kind}: {line.format(**found[kind]) if found[kind]['frames'] else 'none'}")


def _inspect_model(paths: list[str], as_json: bool) -> None:
    from mlip_muon.potential.description import describe
    from mlip_muon.training.card import as_text

    if len(paths) > 1:
        raise InputError("inspect takes data files, or one model. Give the model by itself.")
    if Path(paths[0]).suffix != ".safetensors":
        raise InputError(
            f"{paths[0]} may hold code, and is not opened. Give the model.safetensors."
        )
    found = describe(paths[0])
    print(json.dumps(found) if as_json else as_text(found))


def _export(parser: Parser, words: Sequence[str]) -> None:
    """Write a model as TorchScript (.pt) or an AOTInductor package (.pt2)."""
    from mlip_muon.potential import load_potential
    from mlip_muon.potential.device import choose_device
    from mlip_muon.potential.export import export

    parser.add_argument("model", help="A model.safetensors.")
    parser.add_argument("out", help="The file to write. Its suffix chooses the kind.")
    parser.add_argument("--device", default="cpu", help="Where it will run: cpu, cuda or cuda:N.")
    flags = parser.read(words)
    export(load_potential(flags.model).to(choose_device(flags.device)), Path(flags.out))
    print(f"Wrote {flags.out}, which agrees with {flags.model}.")


COMMANDS: dict[str, Callable[[Parser, Sequence[str]], int | None]] = {
    "train": _train,
    "evaluate": _evaluate,
    "check": _check,
    "distill": _distill,
    "inspect": _inspect,
    "select": _select,
    "refresh": _refresh,
    "compare": _compare,
    "export": _export,
}


class _Console(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        file = sys.stderr if record.levelno > logging.INFO else sys.stdout
        print(record.getMessage(), file=file, flush=True)  # or a log file stays empty until the end


def main(argv: Sequence[str] | None = None) -> int:
    name, *words = (sys.argv[1:] if argv is None else argv) or ["--help"]
    if name in ("-h", "--help"):
        print("usage: mlip-muon COMMAND [--help] ...\n")
        print(table(((f"  {key}", str(x.__doc__)) for key, x in COMMANDS.items()), "<"))
        return 0
    logger, console = logging.getLogger("mlip_muon"), _Console()
    logger.setLevel(logging.DEBUG if os.environ.get("MLIP_MUON_DEBUG") else logging.INFO)
    logger.addHandler(console)
    keep_freed_memory()
    try:
        if name not in COMMANDS:
            raise InputError(f"{name} is not a command. {nearest(name, COMMANDS)}")
        command = COMMANDS[name]
        status = command(Parser(prog=f"mlip-muon {name}", description=command.__doc__), words)
    except InputError as error:
        print(f"mlip-muon: {error}", file=sys.stderr)
        return 2
    except OSError as error:
        print(
            f"mlip-muon: {error}. Check the path, its permissions and the free space.",
            file=sys.stderr,
        )
        return 2
    except (MemoryError, RuntimeError) as error:
        if isinstance(error, RuntimeError) and not OUT_OF_MEMORY.search(str(error)):
            raise
        print(
            "mlip-muon: out of memory. Lower --batch-edges when training. If one frame is too "
            "large, use smaller frames, or a lower --model.cutoff or --model.width.",
            file=sys.stderr,
        )
        return 2
    except KeyboardInterrupt:
        return 130
    finally:
        logger.removeHandler(console)
    return status or 0
