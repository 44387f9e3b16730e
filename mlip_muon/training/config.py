"""The options of a training run."""

import os
from dataclasses import dataclass, field
from typing import Any

from ase.data import atomic_numbers

from mlip_muon.data.config import ReadConfig
from mlip_muon.errors import InputError, check_choice, check_range
from mlip_muon.potential.config import ModelConfig
from mlip_muon.training.isolated import checked_energies
from mlip_muon.training.networks import SIZES

CHOICES = {
    "optimizer": ("auto", "soap", "muon", "adamw"),
    "dtype": ("float32", "float64"),
    "log": ("tensorboard", "wandb"),
    "size": tuple(SIZES),
}
# What a run of so many `epochs` takes. Any other run chooses these for itself.
USUAL: dict[str, Any] = {
    "batch_size": 4,
    "averaging": 0.99,
    "validation_fraction": 0.1,
    "output_scale": 1.0,
    "energy_weight": 2.0,
}


@dataclass(frozen=True, kw_only=True)
class TrainConfig(ReadConfig):
    """The options of a training run.

    Attributes:
        minutes: The time for the whole run. The network, the batch and the epochs are chosen to
            suit it. With neither this nor `epochs`, they are chosen from the data alone.
        size: small, medium or large: a network with a fast simulation, or with a low error.
        epochs: Passes over the training frames. If they are given, nothing is chosen.
        batch_size: Frames in a step, over all processes. It is chosen, or 4 with `epochs`.
        batch_edges: The most edges in a step, which bounds its memory. By default, about 2 GB's
            worth on a CPU and 10 GB's on each GPU.
        seed: Of the initial weights, the validation split and the order of the frames.
        optimizer: auto, soap, muon or adamw. If none is named, a resumed run keeps its own, and a
            new one takes auto, or soap if it is given a `soap_` option.
        lr: For auto, a multiplier of its own steps: 1, or 0.2 in a long run that has no `epochs`
            given. For the others, the peak learning rate.
        weight_decay: Decoupled weight decay.
        soap_anneal: How fast SOAP lowers its own rate, where 0 is not at all. By default, SOAP's.
        soap_power: Of SOAP's second moment. With few frames, 0.5 overfits less than its default.
        warmup: The share of the run over which the rate rises. It then falls linearly to zero.
        averaging: The decay, per step, of the moving average of the weights. A new run takes 0.99.
        output_scale: The size of a new network's energies, beside the data's forces times 1 Å. It
            is chosen, or 1 with `epochs`.
        energy_weight: Of the error in energy per atom, in 1/eV. It is chosen, or 2 with `epochs`.
        forces_weight: Of the error in a force, in Å/eV.
        stress_weight: Of the error in stress, in Å³/eV.
        validation_fraction: The share of the frames that is held out to choose the best model. It
            is chosen, or 0.1 with `epochs`.
        validation: Files whose frames choose the best model, so that none is held out.
        repulsion: Let atoms that are far too close repel as nuclei do. For a new model.
        isolated_atoms: The energy of each element's isolated atom in eV, as H=-13.6,O=-2041.8.
        init: A saved model to fine-tune. Its architecture takes the place of `model`.
        keep: With `init`, step around what that model knows, and print how far it has drifted.
        freeze: Regular expressions for the names of parameters that are not trained.
        error_bars: At the end, store calibrated error bars beside the model.
        log: Also record the run in tensorboard or wandb.
        compile: Compile the training step. It needs a C++ compiler and takes minutes once. By
            default, a run on a CPU compiles if it is long enough to repay that.
        device: cpu, cuda, cuda:N, or auto for a GPU if there is one.
        dtype: float32 or float64.
        model: The architecture. What is given here is never chosen.
    """

    minutes: float | None = None
    size: str | None = None
    epochs: float | None = None
    batch_size: int | None = None
    batch_edges: int | None = None
    seed: int = 0
    optimizer: str | None = None
    lr: float | None = None
    weight_decay: float = 0.0
    soap_anneal: float | None = None
    soap_power: float | None = None
    warmup: float = 0.05
    averaging: float | None = None
    output_scale: float | None = None
    energy_weight: float | None = None
    forces_weight: float = 1.0
    stress_weight: float = 1.0
    validation_fraction: float | None = None
    validation: list[str] = field(default_factory=list)
    repulsion: bool = True
    isolated_atoms: dict[str, float] = field(default_factory=dict)
    init: str | None = None
    keep: bool = False
    freeze: list[str] = field(default_factory=list)
    error_bars: bool = True
    log: str | None = None
    compile: bool | None = None
    device: str = "auto"
    dtype: str = "float32"
    model: ModelConfig = field(default_factory=ModelConfig)

    def __post_init__(self) -> None:
        super().__post_init__()
        files: Any = self.validation
        files = [files] if isinstance(files, str | os.PathLike) else files
        object.__setattr__(self, "validation", [os.fspath(file) for file in files])
        object.__setattr__(self, "isolated_atoms", checked_energies(self.isolated_atoms))
        for name, choices in CHOICES.items():
            if name == "dtype" or getattr(self, name) is not None:
                object.__setattr__(self, name, check_choice(name, getattr(self, name), choices))
        if self.epochs is not None:
            if self.minutes is not None:
                raise InputError("minutes and epochs both set the run's length. Give one of them.")
            if self.epochs % 1 == 0:
                object.__setattr__(self, "epochs", int(self.epochs))
            for name, value in USUAL.items():
                if getattr(self, name) is None:
                    object.__setattr__(self, name, value)
        limits = {
            "minutes": (0.001, 1e6),
            "epochs": (1, 1e7),
            "batch_size": (1, 1e6),
            "batch_edges": (1, 1e10),
            "seed": (0, 2**32),
            "lr": (1e-12, 1e12),
            "weight_decay": (0, 1e3),
            "soap_anneal": (0, 1e12),
            "soap_power": (0.01, 1),
            "warmup": (0, 0.9),
            "averaging": (0, 0.999999),
            "output_scale": (1e-3, 1e3),
            "energy_weight": (0, 1e9),
            "forces_weight": (0, 1e9),
            "stress_weight": (0, 1e9),
            "validation_fraction": (1e-6, 0.9),
        }
        for name, (low, high) in limits.items():
            if getattr(self, name) is not None:
                check_range(name, getattr(self, name), low, high)
        if not any(self.loss_weights):
            raise InputError("all three weights of the loss are 0. Make one of them positive.")
        if self.keep and not (self.init and self.chosen_optimizer == "auto"):
            raise InputError(
                "keep is for fine-tuning with auto. Give --init MODEL, and no other --optimizer."
            )
        if self.size and self.init:
            raise InputError("fine-tuning keeps the starting model's network. Leave size out.")
        if self.soap_options and self.optimizer not in ("soap", None):
            raise InputError(
                f"soap_{min(self.soap_options)} does not apply to {self.optimizer}. Remove it, or "
                "use the optimizer soap."
            )

    @property
    def chosen_optimizer(self) -> str:
        """For a new run."""
        return self.optimizer or ("soap" if self.soap_options else "auto")

    @property
    def soap_options(self) -> dict[str, float]:
        given = {"anneal": self.soap_anneal, "power": self.soap_power}
        return {name: value for name, value in given.items() if value is not None}

    @property
    def references(self) -> dict[int, float]:
        """`isolated_atoms`, by atomic number."""
        return {atomic_numbers[symbol]: x for symbol, x in self.isolated_atoms.items()}

    @property
    def loss_weights(self) -> tuple[float, float, float]:
        energy = USUAL["energy_weight"] if self.energy_weight is None else self.energy_weight
        return energy, self.forces_weight, self.stress_weight
