"""How to read labelled structures."""

from dataclasses import dataclass

from ase import units

from mlip_muon.errors import check_choice

ENERGY_UNITS = {
    "eV": 1.0,
    "kcal/mol": units.kcal / units.mol,
    "kJ/mol": units.kJ / units.mol,
    "Hartree": units.Hartree,
    "Rydberg": units.Rydberg,
}
LENGTH_UNITS = {"Angstrom": 1.0, "Bohr": units.Bohr}


@dataclass(frozen=True, kw_only=True)
class ReadConfig:
    """How to read labelled structures.

    Attributes:
        energy_key: Where the energy is stored. By default, under any usual name.
        forces_key: Where the forces are stored.
        stress_key: Where the stress is stored, in ASE's sign.
        virial_key: Where the virial is stored, to be used in place of a stress.
        energy_unit: The file's unit of energy: eV, kcal/mol, kJ/mol, Hartree or Rydberg.
        length_unit: The file's unit of length: Angstrom or Bohr. Forces and stress follow both.
    """

    energy_key: str | None = None
    forces_key: str | None = None
    stress_key: str | None = None
    virial_key: str | None = None
    energy_unit: str = "eV"
    length_unit: str = "Angstrom"

    def __post_init__(self) -> None:
        for name, choices in ("energy_unit", ENERGY_UNITS), ("length_unit", LENGTH_UNITS):
            object.__setattr__(self, name, check_choice(name, getattr(self, name), choices))
