"""The lines of a file, compressed or not."""

import io
from collections.abc import Generator
from pathlib import Path

from ase.io.formats import open_with_compression

from mlip_muon.data.limits import LONGEST_LINE
from mlip_muon.errors import InputError


def open_text(path: Path) -> io.TextIOWrapper:
    return io.TextIOWrapper(open_with_compression(str(path), "rb"), "utf-8-sig", "replace")


def lines_of(path: Path) -> Generator[str, None, None]:
    """A small compressed file may hold a line that no memory does."""
    with open_text(path) as text:
        while line := text.readline(LONGEST_LINE + 1):
            if len(line) > LONGEST_LINE:
                raise InputError(
                    f"it has a line over the limit of {LONGEST_LINE:,} characters. Check that this "
                    "is a file of structures, and remove large entries that are no labels."
                )
            yield line
