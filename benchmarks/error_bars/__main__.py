"""Print a table of docs/error-bars.md or docs/training.md."""

import argparse
from pathlib import Path

from benchmarks.error_bars import choosing, holes, ranking
from benchmarks.error_bars.cases import DATA
from benchmarks.timing import print_row
from mlip_muon.allocator import keep_freed_memory

TABLES = {"ranking": ranking, "choosing": choosing, "holes": holes}

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("table", choices=TABLES)
parser.add_argument("folder", type=Path, help="Holds acac/, alloy/ and si/.")
parser.add_argument("--data", nargs="+", choices=DATA, default=list(DATA))
parser.add_argument("--networks", nargs="+", choices=["ours", "nequip"], default=["ours", "nequip"])
parser.add_argument("--kept", type=Path, default=Path("run-error-bars"), help="For the models.")
options = parser.parse_args()
keep_freed_memory()
print_row(*TABLES[options.table].COLUMNS)
for name in ["alloy"] if options.table == "choosing" else options.data:
    if options.table == "ranking":
        found = (
            x for n in options.networks for x in ranking.rows(n, name, options.folder, options.kept)
        )
    elif options.table == "holes":
        found = holes.rows(name, options.folder, options.kept)
    else:
        found = choosing.rows(options.folder)
    for row in found:
        print_row(*row)
