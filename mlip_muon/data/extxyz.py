"""Hand extended XYZ to ASE one frame at a time, and check what comes back.

Given a whole file, ASE stops at a blank line, loses what follows an apostrophe, drops undeclared
columns, and refuses a stress of six numbers and a matrix in nested brackets.
"""

import io
import re
from collections.abc import Iterator
from contextlib import closing
from itertools import islice
from pathlib import Path
from typing import Any

from ase import Atoms
from ase.io.extxyz import key_val_str_to_dict, read_xyz

from mlip_muon.data.limits import LONGEST_FRAME, LONGEST_LINE, check_atom_count
from mlip_muon.data.text import lines_of, open_text
from mlip_muon.errors import InputError

QUOTED = r"""=\s*(?:"(?:\\.|[^"\\])*"|'[^']*'|\[[^=\]]*\]|\{[^={}]*\})(?=\s|$)"""
STRUCTURE = {"lattice": "Lattice", "properties": "Properties", "pbc": "pbc"}
IMPORTANT = re.compile(r"energy|stress|virial|^(lattice|properties|pbc)$", re.IGNORECASE)
COLUMNS = re.compile(r"(?<![^:])(species|pos|positions)(?=:.:)|(?<=:)[rils](?=:\d)", re.IGNORECASE)
NAMES = re.compile(r"""(?<!\S)(head|config_type)\s*=\s*(?:"([^"]*)"|'([^']*)'|(\S+))""", re.I)
ROW = r"\s*\[\s*((?:[^\s,=\[\]]+[\s,]+){2}[^\s,=\[\]]+)\s*\][\s,]*"
MATRIX = re.compile(rf"""=\s*(["']?)\[{ROW * 3}\]\1""")
EMPTY = re.compile(rf"""({QUOTED})|(?<!\S)([^\s=]+)=(?=\s+[A-Za-z_][^\s="']*\s*=|\s*$)""")
MARK = "~"  # hides a key from ASE's special treatment


def looks_like_xyz(path: Path) -> bool:
    """Whether the file opens with a count of atoms, whatever its suffix."""
    with open_text(path) as text:
        return re.match(r"\s*\d+[ \t]*\n", text.read(4096)) is not None


def read_extxyz(path: Path) -> Iterator[Atoms]:
    blank = 0
    with closing(lines_of(path)) as text:
        for line in text:
            # A byte-order mark stays inside files that were joined with `cat`.
            count = line.strip().lstrip("\ufeff")
            blank = 0 if count else blank + len(line)
            if not count and blank <= LONGEST_LINE:
                continue
            if not count.isdecimal():
                raise InputError(
                    f"expected the number of atoms, and found {count[:60]!r}. Check the count of "
                    "the frame before, and remove any text between frames."
                )
            check_atom_count(int(count))
            lines = _take(text, int(count) + 1)
            if len(lines) <= int(count):
                raise InputError(
                    f"the file ends after {max(len(lines) - 1, 0)} of {count} atoms. It is "
                    "truncated: copy it again, or remove this frame."
                )
            yield _read_frame(lines[0], lines[1:])


def _take(text: Iterator[str], count: int) -> list[str]:
    lines, size = [], 0
    for line in islice(text, count):
        lines.append(line)
        if (size := size + len(line)) > LONGEST_FRAME:
            raise InputError(
                f"it is over the limit of {LONGEST_FRAME:,} characters. Remove the columns that "
                "are no labels."
            )
    return lines


def _read_frame(comment: str, rows: list[str]) -> Atoms:
    info = _parse_comment(comment)
    structure = {key: info.pop(key) for key in STRUCTURE.values() if key in info}
    structure["Properties"] = COLUMNS.sub(
        lambda x: x[1].lower() if x[1] else x[0].upper(),
        str(structure.get("Properties", "species:S:1:pos:R:3")),
    )
    _check_rows(rows, structure["Properties"])
    text = io.StringIO(f"{len(rows)}\n{MARK}\n{''.join(rows)}")
    atoms = next(read_xyz(text, 0, properties_parser=lambda _: structure))
    atoms.info.update(info)
    return atoms


def _parse_comment(line: str) -> dict[str, Any]:
    def prepare(match: re.Match[str]) -> str:
        value, key, stray = match.groups()
        return value or (STRUCTURE.get(key.lower(), MARK + key) if key else f"\\{stray}")

    def without_empty(match: re.Match[str]) -> str:  # ASE would take the next entry for its value
        if match[2] and IMPORTANT.search(match[2]):
            raise InputError(f"{match[2]} has no value in the comment line. Give it one.")
        return match[1] or ""

    # Each row of a lattice is a vector, as in the flat form.
    line = EMPTY.sub(without_empty, MATRIX.sub(r"=[\2 \3 \4]", line))
    special = r"(?<!\S)((?i:lattice|properties|pbc)|stress|virial)(?=\s*=)"
    parsed = key_val_str_to_dict(re.sub(rf"""({QUOTED})|{special}|(['"\[{{\\])""", prepare, line))
    info = {key.removeprefix(MARK): value for key, value in parsed.items()}
    for key, *texts in NAMES.findall(line):  # ASE takes F for false, and 007 for 7
        if not isinstance(info.get(key, ""), str):
            info[key] = "".join(texts)
    written = re.findall(r"(?<!\S)([^\s=]+)\s*=", re.sub(QUOTED, "=_", line))
    for key in filter(IMPORTANT.search, written):
        if written.count(key) > 1:
            raise InputError(f"{key} is given twice in the comment line. Remove one.")
        if STRUCTURE.get(key.lower(), key) not in info:
            raise InputError(
                f"{key} is in the comment line, but ASE did not read it. Look before it for a key "
                "with no value or an open quote."
            )
    return info


def _check_rows(rows: list[str], properties: str) -> None:
    fields = properties.split(":")
    if not {"pos", "positions"} & set(fields[::3]):
        raise InputError(f"Properties={properties} has no positions. Name that column pos.")
    declared = sum(map(int, fields[2::3]))
    columns = [row.split() for row in rows]
    for index, row in enumerate(columns, start=1):
        if len(row) != declared:
            raise InputError(
                f"atom {index} has {len(row)} columns, and Properties={properties} declares "
                f"{declared}. Check that the frame is whole and that every column is declared."
            )
    if not rows[-1].endswith("\n"):  # an editor's habit, or a cut inside the last number
        *others, last = (len(row[-1].partition(".")[2]) for row in columns)
        if len(set(others)) == 1 and last < others[0] and others[0] >= 4:
            raise InputError(
                "the last number is shorter than those above it, and no line break follows. The "
                "file looks truncated: copy it again or, if it is whole, end it with a line break."
            )
