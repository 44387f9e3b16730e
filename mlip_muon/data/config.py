"""How to read labelled structures."""

from dataclasses import dataclass

from mlip_muon.data.units import checked_size
from mlip_muon.errors import check_choice

QUANTITIES = ("energy", "length", "forces", "stress")  # that have an option for their unit
SIGNS = {"stress_sign": ("ase", "vasp"), "forces_sign": ("force", "gradient")}
# A resumed run compares its options as text, so these have one spelling.
_USUAL = {
    x.lower(): x for x in ("eV", "kcal/mol", "kJ/mol", "Hartree", "Rydberg", "Angstrom", "Bohr")
}


@dataclass(frozen=True, kw_only=True)
class ReadConfig:
    """How to read labelled structures.

    Attributes:
        energy_key: Where the energy is stored. By default, under any usual name.
        forces_key: Where the forces are stored.
        stress_key: Where the stress is stored.
        virial_key: Where the virial is stored, to be used in place of a stress.
        energy_unit: Such as kcal/mol, kJ/mol or Hartree. By default, what the file declares, or eV.
        length_unit: Such as Bohr or nm. By default, what the file declares, or Angstrom.
        forces_unit: Such as Hartree/Bohr. By default, what the file declares, or energy / length.
        stress_unit: Such as GPa or kbar. By default, what the file declares, or energy / volume.
        stress_sign: ase, if a stretched cell's stress is positive; vasp, if a compressed one's is.
        forces_sign: force, or gradient if the forces' column holds the energy's gradient.
        head: Read only the frames whose `head` has this name, as in MACE's files.
        charge: Read only the frames of this total charge, and isolated atoms.
        spin: Read only the frames that state this `spin` or `multiplicity`, or none.
        trust_labels: Use labels though they seem to contradict each other or their units.
    """

    energy_key: str | None = None
    forces_key: str | None = None
    stress_key: str | None = None
    virial_key: str | None = None
    energy_unit: str | None = None
    length_unit: str | None = None
    forces_unit: str | None = None
    stress_unit: str | None = None
    stress_sign: str = "ase"
    forces_sign: str = "force"
    head: str | None = None
    charge: float | None = None
    spin: float | None = None
    trust_labels: bool = False

    def __post_init__(self) -> None:
        for name, choices in SIGNS.items():
            object.__setattr__(self, name, check_choice(name, getattr(self, name), choices))
        for quantity, unit in self.units.items():
            checked_size(f"{quantity}_unit", unit, quantity)
            object.__setattr__(self, f"{quantity}_unit", _USUAL.get(unit.lower(), unit))

    @property
    def flips_a_sign(self) -> bool:
        return self.stress_sign == "vasp" or self.forces_sign == "gradient"

    @property
    def units(self) -> dict[str, str]:
        """Those that are given."""
        return {
            x: str(unit) for x in QUANTITIES if (unit := getattr(self, f"{x}_unit")) is not None
        }
