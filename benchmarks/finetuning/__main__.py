"""`Auto` with and without `keep`, against tuned Adam. It makes the runs that are not on record."""

import argparse
from itertools import product
from pathlib import Path

from benchmarks.finetuning import report
from benchmarks.finetuning.cases import CASES
from benchmarks.finetuning.search import Search
from benchmarks.finetuning.task import OURS
from benchmarks.records import Records
from benchmarks.timing import set_up


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.finetuning", description=__doc__)
    parser.add_argument("data", type=Path, help="A folder of data sets; see docs/benchmarks.md.")
    parser.add_argument("--records", type=Path, default=Path(__file__).with_name("runs.jsonl"))
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--seed", type=int, default=0, help="Of the order of the frames.")
    parser.add_argument(
        "--multipliers", nargs="+", type=float, default=[], help="Further ones for the plot."
    )
    parser.add_argument("--plot", type=Path, help="Where to draw new errors against old ones.")
    parser.add_argument(
        "--shortened", action="store_true", help="Also find the shortest runs that match Adam."
    )
    options = set_up(parser)
    records = Records(options.records)
    searches = [Search(name, records, options.data, options.seed) for name in options.cases]
    report.tables(searches, options.shortened)
    for search, lr in product(searches, options.multipliers):
        for method in set(OURS) & set(search.case.methods):
            search.run(method, lr)
    if options.plot:
        report.plot(searches, options.plot)


if __name__ == "__main__":
    main()
