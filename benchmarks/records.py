"""Results, remembered in a file, so that a search resumes and a peer's run is made once."""

import json
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

Row = dict[str, Any]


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
