"""Results, remembered in a file, so that a search resumes and a peer's run is made once."""

import json
import sys
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

from safetensors.numpy import load_file

from mlip_muon.optim.rules.auto.recipes import AutoOptions

Row = dict[str, Any]
TRAJECTORIES = Path(__file__).parents[1] / "tests/stored/trajectories.safetensors"


def trajectory(name: str, path: Path = TRAJECTORIES) -> int:
    """Part of the key of our rows. The tests hold a rule to its stored trajectory, so a change of
    its code or of its constants outdates its rows, and no others.
    """
    return zlib.crc32(load_file(path)[name].tobytes())


def recipe(pretrained: bool = False) -> int:
    return trajectory(f"auto-{AutoOptions.recipe}{'-pretrained' * pretrained}")


class Records:
    """A line of JSON for each result. Processes may share the file."""

    def __init__(self, path: Path) -> None:
        self.path = path
        path.touch()

    def find_all(self, key: Row) -> list[Row]:
        rows = map(json.loads, self.path.read_text().splitlines())
        return [row for row in rows if key.items() <= row.items()]

    def find(self, key: Row) -> Row | None:
        return next(iter(self.find_all(key)), None)

    def get(self, key: Row, measure: Callable[[], Row]) -> Row:
        if row := self.find(key):
            return row
        line = json.dumps(key | measure())
        with self.path.open("a") as file:
            print(line, file=file)
        print(line, file=sys.stderr, flush=True)
        return json.loads(line)
