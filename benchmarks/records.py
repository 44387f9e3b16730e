"""Results, remembered in a file, so that a search resumes and a peer's run is made once."""

import json
import sys
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

from mlip_muon.optim.rules.auto.recipes import AutoOptions

Row = dict[str, Any]


def recipe(pretrained: bool = False) -> int:
    """Part of the key of Auto's rows, so that a change of its constants outdates them alone."""
    options = AutoOptions(pretrained=pretrained)
    return zlib.crc32(repr((options.constants, options)).encode())


class Records:
    """A line of JSON for each result. Processes may share the file."""

    def __init__(self, path: Path) -> None:
        self.path = path
        path.touch()

    def find(self, key: Row) -> Row | None:
        rows = map(json.loads, self.path.read_text().splitlines())
        return next((row for row in rows if key.items() <= row.items()), None)

    def get(self, key: Row, measure: Callable[[], Row]) -> Row:
        if row := self.find(key):
            return row
        line = json.dumps(key | measure())
        with self.path.open("a") as file:
            print(line, file=file)
        print(line, file=sys.stderr, flush=True)
        return json.loads(line)
