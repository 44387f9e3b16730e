"""The largest frame that is read for training or evaluation."""

from mlip_muon.errors import InputError

MOST_ATOMS = 100_000
MOST_EDGES = 5_000_000
LONGEST_LINE = 10_000_000  # characters; also of the blank lines between two frames
LONGEST_FRAME = 200_000_000  # characters
CLOSEST = 0.1  # Å; atoms that are nearer overlap


def check_atom_count(count: int) -> None:
    if count == 0:
        raise InputError("it has no atoms. Remove it.")
    if count > MOST_ATOMS:
        raise InputError(
            f"it has {count:,} atoms, over the limit of {MOST_ATOMS:,}. Use smaller frames."
        )


def check_edge_count(count: float, cutoff: float) -> None:
    if count > MOST_EDGES:
        raise InputError(
            f"it has about {count:,.0f} edges within {cutoff:g} Å, over the limit of "
            f"{MOST_EDGES:,}. Check its cell, or use a shorter cutoff. If lengths are in nm, give "
            "--length-unit."
        )
