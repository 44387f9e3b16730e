"""What is trained: the networks, data sets and schedules."""

from pathlib import Path
from typing import NamedTuple

FILES = {"acac": ("train_300K.xyz", "test_MD_300K.xyz")}  # the other sets: train.xyz and test.xyz

NAMES = {"ours": "our potential", "nequip": "NequIP", "schnet": "SchNet", "mace": "MACE"}
NAMES |= {"acac": "acetylacetone", "si": "silicon", "substituted": "89 elements in one pass"}


class Case(NamedTuple):
    network: str  # ours, nequip, schnet or mace
    data: str
    width: int
    batch_size: int
    steps: int
    schedule: str  # decay, constant or plateau in our trainer; or the command whose own is used
    unseen: bool = False  # it had no part in the choice of Auto's recipe
    switch: bool = False  # whether the loss turns to the energies late in the run, as MACE's does

    @property
    def error(self) -> str:
        """A few large forces set the RMSE of the model-labelled crystals, and make it noisy."""
        return "mae" if self.data == "substituted" else "rmse"

    def describe(self) -> str:
        how = {"decay": "", "constant": ", constant rate"}.get(self.schedule, f", {self.schedule}")
        return f"{NAMES[self.network]}, {NAMES.get(self.data, self.data)}{how}"

    def files(self, folder: Path) -> list[Path]:
        """For training and for testing."""
        return [folder / self.data / x for x in FILES.get(self.data, ("train.xyz", "test.xyz"))]


CASES = {
    "ours-acac": Case("ours", "acac", 32, 4, 1356, "decay"),
    "ours-si": Case("ours", "si", 32, 4, 1176, "decay"),
    "ours-crystals": Case("ours", "crystals", 16, 8, 1800, "decay"),
    "ours-alloy": Case("ours", "alloy", 16, 8, 600, "constant"),
    "nequip-acac": Case("nequip", "acac", 16, 4, 5424, "decay"),
    "nequip-si": Case("nequip", "si", 16, 4, 294, "decay"),
    "schnet-acac": Case("schnet", "acac", 48, 16, 1000, "constant"),
    "schnet-crystals": Case("schnet", "crystals", 32, 64, 280, "decay"),
    "nequip-train": Case("nequip", "acac", 16, 5, 960, "nequip-train"),
    "ours-liquid": Case("ours", "liquid", 16, 4, 312, "decay", unseen=True),
    "mace-train": Case("mace", "acac", 16, 5, 600, "mace_run_train", unseen=True),
}
# One pass over the 100,000 model-labelled crystals.
ONE_PASS = {
    "ours-pass-64": Case("ours", "substituted", 16, 64, 1563, "decay"),
    "ours-pass-8": Case("ours", "substituted", 16, 8, 12500, "decay"),
    "ours-pass-512": Case("ours", "substituted", 16, 512, 195, "decay", unseen=True),
    "ours-pass-wide": Case("ours", "substituted", 64, 64, 1563, "decay", unseen=True),
    "nequip-pass-64": Case("nequip", "substituted", 16, 64, 1563, "decay", True, switch=True),
}
LONG = {
    "ours-acac-long": Case("ours", "acac", 8, 2, 20000, "decay", unseen=True),
    "schnet-acac-long": Case("schnet", "acac", 32, 2, 20000, "plateau", unseen=True),
}
CASES |= ONE_PASS | LONG
# Against AdamW alone, to see what width does.
WIDTHS = {f"schnet-{n}": Case("schnet", "acac", n, 4, 480, "decay") for n in (32, 256)}
CASES |= WIDTHS


class Job(NamedTuple):
    """One run. A `momentum` of None is the optimizer's own. `clip` bounds the gradient's norm."""

    case: str
    optimizer: str
    lr: float
    steps: int
    momentum: float | None = None
    seed: int = 0
    clip: float | None = None
