"""One potential fits one surface: one level of theory, and one charge and spin for a formula."""

import math
import re
from collections import Counter
from numbers import Real
from typing import Any

from ase import Atoms

from mlip_muon.data.config import ReadConfig
from mlip_muon.data.declared import AFFIXED, DEFAULT_HEAD, Warn, text_of
from mlip_muon.data.labels import info_of
from mlip_muon.errors import InputError, nearest

_NAMES = {
    "charge": re.compile(AFFIXED.format("((tot|total|net|mol)_?)?(charge|chrg)"), re.IGNORECASE),
    "spin": re.compile(
        AFFIXED.format("((tot|total)_?)?spin|(spin_?)?mult(iplicity)?"), re.IGNORECASE
    ),
}
LONE_BOX = 6.0  # Å; a single atom that is as far from its images is alone


def is_lone(atoms: Atoms) -> bool:
    return len(atoms) == 1 and bool((atoms.cell.lengths()[atoms.pbc] >= LONE_BOX).all())


def _stated(info: dict[str, Any], name: str) -> float | None:
    """To a tenth, since a sum of partial charges is never quite whole."""
    values = (x for key, x in info.items() if _NAMES[name].fullmatch(key) and isinstance(x, Real))
    return next((round(float(x), 1) + 0.0 for x in values if math.isfinite(x)), None)


class Surface:
    """Takes the frames that the options choose, and refuses a mixture where they choose none."""

    def __init__(self, config: ReadConfig, warn: Warn) -> None:
        self._config, self._warn = config, warn
        self._heads: Counter[str] = Counter()
        self._left_out: Counter[str] = Counter()
        self._first: dict[tuple[str, str], tuple[float, str]] = {}  # by name and formula

    def takes(self, atoms: Atoms, where: str) -> bool:
        config, info = self._config, info_of(atoms)
        head = text_of(info, "head") or DEFAULT_HEAD
        self._heads[head] += 1
        if config.head is not None and head != config.head:
            return self._leave_out(f"are not of the head {config.head}")
        if self._has_several_heads():  # the rest is read only to count them
            return False
        state = {name: _stated(info, name) for name in _NAMES}
        if state["charge"] is None:
            state["charge"] = round(atoms.get_initial_charges().sum())
        if is_lone(atoms):  # it is its element's reference, whatever the molecules' state
            return not state["charge"] or self._leave_out("are lone ions, not isolated atoms")
        for name, value in state.items():
            if value is not None and getattr(config, name) not in (None, value):
                return self._leave_out(f"have another {name} than {getattr(config, name):g}")
        for name, value in state.items():
            if value is not None and not config.trust_labels:
                self._check_same(name, value, atoms.get_chemical_formula(), where)
        return True

    def _leave_out(self, reason: str) -> bool:
        self._left_out[reason] += 1
        return False

    def _has_several_heads(self) -> bool:
        return self._config.head is None and len(self._heads) > 1 and not self._config.trust_labels

    def _check_same(self, name: str, value: float, formula: str, where: str) -> None:
        first, its_place = self._first.setdefault((name, formula), (value, where))
        if value != first:
            raise InputError(
                f"{formula} has {name} {value:g} here, and {name} {first:g} in {its_place}. The "
                "potential sees only elements and positions, so it cannot fit both. Choose one "
                f"with --{name} {first:g} or --{name} {value:g}."
            )

    def finish(self) -> None:
        chosen, counts = self._config.head, self._heads
        if self._has_several_heads():
            heads = ", ".join(f"{head} ({count} frames)" for head, count in counts.items())
            raise InputError(
                f"the frames are of several heads: {heads}. Choose one with --head NAME."
            )
        if chosen is not None and counts and chosen not in counts:
            raise InputError(f"--head: no frame has the head {chosen!r}. {nearest(chosen, counts)}")
        reasons = [f"{count} frames {reason}" for reason, count in self._left_out.items()]
        if counts and self._left_out.total() == counts.total():
            raise InputError(f"no frame is left: {'; '.join(reasons)}. Check --charge and --spin.")
        for reason in reasons:
            self._warn(f"{reason}, and are left out.")
