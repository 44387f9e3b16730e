"""How to read labelled structures."""

from dataclasses import dataclass

from mlip_muon.data.units import checked_size
from mlip_muon.errors import check_choice

QUANTITIES = ("energy", "length", "forces", "stress")  # that have an option for their unit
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
        head: Read only the frames whose `head` has this name, as in MACE's files.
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
    head: str | None = None

    def __post_init__(self) -> None:
        sign = check_choice("stress_sign", self.stress_sign, ("ase", "vasp"))
        object.__setattr__(self, "stress_sign", sign)
        for quantity, unit in self.units.items():
            checked_size(f"{quantity}_unit", unit, quantity)
            object.__setattr__(self, f"{quantity}_unit", _USUAL.get(unit.lower(), unit))

    @property
    def units(self) -> dict[str, str]:
        """Those that are given."""
        return {
            x: str(unit) for x in QUANTITIES if (unit := getattr(self, f"{x}_unit")) is not None
        }
