"""Each package's calculator, its network, and how to train that."""

import logging
from collections.abc import Callable
from contextlib import redirect_stdout
from io import StringIO
from pathlib import Path
from typing import Any, NamedTuple
from warnings import catch_warnings, filterwarnings

import torch
from ase import Atoms
from ase.calculators.calculator import BaseCalculator
from torch import Tensor, nn

from mlip_muon.calculator import PotentialCalculator
from mlip_muon.errors import InputError
from mlip_muon.potential.forces import predictor_of
from mlip_muon.sensitivity.probes import Predictor


class Model(NamedTuple):
    calculator: BaseCalculator
    network: nn.Module | None = None  # the calculator's own, so that training changes both
    predictor: Callable[[Any], Predictor] | None = None  # of that network


def _sevennet(name: str, device: torch.device) -> Model:
    from sevenn.calculator import SevenNetCalculator

    from mlip_muon.trainers import sevennet_model

    with catch_warnings():
        filterwarnings("ignore", "No tensor product accelerator")  # on a CPU, it gets ours
        calculator = SevenNetCalculator(name, device=device)
    return Model(calculator, calculator.model, sevennet_model.predictor_of)


def _mace(name: str, device: torch.device) -> Model:
    from mace.calculators import MACECalculator, mace_mp

    from mlip_muon.trainers import mace_model

    is_file = Path(name).is_file() or Path(name).suffix in (".model", ".pt")
    load = MACECalculator if is_file else mace_mp
    calculator = load(name, device=str(device), default_dtype="float32")
    head = calculator.available_heads.index(calculator.head)
    return Model(calculator, calculator.models[0], lambda x: mace_model.predictor_of(x, head))


def _nequip(name: str, device: torch.device) -> Model:
    from nequip.integrations.ase import NequIPCalculator

    from mlip_muon.trainers import nequip_model

    calculator = NequIPCalculator._from_saved_model(name, device, True)
    return Model(calculator, calculator.model, nequip_model.predictor_of)


def _chgnet(name: str, device: torch.device) -> Model:
    from chgnet.model import CHGNet, CHGNetCalculator
    from pymatgen.io.ase import AseAtomsAdaptor

    def predictor(network: Any) -> Predictor:
        def predict(atoms: Atoms) -> tuple[Tensor, Tensor]:
            graph = network.graph_converter(AseAtomsAdaptor.get_structure(atoms))
            found = network([graph.to(str(device))], task="ef")
            return found["e"][0] * (len(atoms) if network.is_intensive else 1), found["f"][0]

        return predict

    network = CHGNet.from_file(name) if Path(name).is_file() else CHGNet.load(model_name=name)
    return Model(CHGNetCalculator(network, use_device=str(device)), network, predictor)


def _own(name: str, device: torch.device) -> Model:
    calculator = PotentialCalculator(name, device)
    return Model(calculator, calculator.model, predictor_of)


# With what pip calls each.
PACKAGES = {
    "sevennet": (_sevennet, "sevenn"),
    "mace": (_mace, "mace-torch"),
    "nequip": (_nequip, "nequip"),
    "chgnet": (_chgnet, "chgnet"),
    "mlip-muon": (_own, "mlip-muon"),
}


def load_model(package: str, name: str, device: torch.device) -> Model:
    (load, distribution), handlers = PACKAGES[package], logging.root.handlers[:]
    try:
        with redirect_stdout(StringIO()):  # their greetings
            return load(name, device)
    except InputError:
        raise
    except ModuleNotFoundError as error:
        raise InputError(
            f"the teacher needs {error.name}, which is not installed. Run `pip install "
            f"{distribution}`."
        ) from None
    except Exception as error:  # each package has its own way to refuse a name or a file
        raise InputError(
            f"{package} cannot load the teacher {name!r} ({type(error).__name__}: "
            f"{' '.join(str(error).split())[:300]}). Check its name, or the path of its file."
        ) from error
    finally:
        logging.root.handlers[:] = handlers  # MACE adds one, which would repeat our lines
