"""Which elements a model has, where it says so."""

from collections.abc import Collection, Mapping
from numbers import Integral
from typing import Any

from torch import Tensor, nn

from mlip_muon.optim import _torch
from mlip_muon.optim.structure.parameters import is_a, walk

# Of our potential, MACE, SevenNet and NequIP.
ATTRIBUTES = ("elements", "atomic_numbers", "type_map", "type_names")
TABLE = """
    H He Li Be B C N O F Ne Na Mg Al Si P S Cl Ar K Ca Sc Ti V Cr Mn Fe Co Ni Cu Zn Ga Ge As Se
    Br Kr Rb Sr Y Zr Nb Mo Tc Ru Rh Pd Ag Cd In Sn Sb Te I Xe Cs Ba La Ce Pr Nd Pm Sm Eu Gd Tb
    Dy Ho Er Tm Yb Lu Hf Ta W Re Os Ir Pt Au Hg Tl Pb Bi Po At Rn Fr Ra Ac Th Pa U Np Pu Am Cm
    Bk Cf Es Fm Md No Lr Rf Db Sg Bh Hs Mt Ds Rg Cn Nh Fl Mc Lv Ts Og
"""
NUMBERS = {symbol: z for z, symbol in enumerate(TABLE.split(), 1)}


def atomic_number(element: Any) -> int | None:
    if isinstance(element, str):
        return NUMBERS.get(element)
    return int(element) if isinstance(element, Integral) and 0 < int(element) <= 118 else None


def elements_of(model: nn.Module) -> tuple[int, ...]:
    """Atomic numbers, in the order of the model's weights. Empty if it does not say."""
    for _, module in walk(model):
        if is_a(module, "chgnet.AtomEmbedding"):
            return tuple(range(1, len(next(module.parameters())) + 1))
        for name in ATTRIBUTES:
            found: Any = getattr(module, name, None)
            if isinstance(found, Tensor):
                found = found.tolist() if _torch.has_values(found) else None
            found = found.tolist() if hasattr(found, "tolist") else found
            if isinstance(found, Mapping) and all(isinstance(x, int) for x in found.values()):
                found = sorted(found, key=found.__getitem__)
            if isinstance(found, Collection) and not isinstance(found, str):
                if name == "type_map" and list(found) == list(range(len(NUMBERS) + 1)):
                    # SevenNet's `univ`. No atom uses its row 0, which may as well follow hydrogen.
                    return (1, *NUMBERS.values())
                numbers = tuple(z for z in map(atomic_number, found) if z)
                if numbers and len(numbers) == len(found):
                    return numbers
    return ()
