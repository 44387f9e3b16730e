"""Auto at its defaults against tuned peers. It prints all that is on record."""

import argparse
from pathlib import Path

from benchmarks.convergence import one_pass, recorded, report, search
from benchmarks.convergence.cases import CASES
from benchmarks.convergence.optimizers import OURS, PEERS
from benchmarks.convergence.runs import RECORDS, Runs
from benchmarks.timing import set_up


def complete(runs: Runs, case: str, peers: list[str], seeds: int) -> None:
    """Tune the peers, run ours, and find Auto's shortest run that matches AdamW. Time both."""
    jobs = {x: search.tuned(runs, case, x) for x in peers}
    jobs |= {x: search.default(case, x) for x in ("soap", "auto")}
    results = {name: search.result(runs, job, seeds) for name, job in jobs.items()}
    search.share_of_steps(runs, results["auto"], results["adamw"].mean("validation"), seeds)
    runs.timing(case)


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.convergence", description=__doc__)
    parser.add_argument("data", type=Path, help="A folder of data sets; see docs/benchmarks.md.")
    parser.add_argument("--records", type=Path, default=RECORDS, help="A new file starts afresh.")
    parser.add_argument("--cases", nargs="+", choices=CASES, default=[], help="Complete these.")
    parser.add_argument("--peers", nargs="+", choices=PEERS, default=list(PEERS))
    parser.add_argument("--seeds", type=int, default=1, help="At least so many, after tuning.")
    parser.add_argument("--plot", type=Path, help="Write the plot to this file.")
    parser.add_argument("--only", nargs="+", choices=OURS, help="Just these, with no peer.")
    parser.add_argument("--factors", nargs="+", type=float, default=[1], help="On their rates.")
    parser.add_argument("--one-pass", action="store_true", help="Those cases' own table and plot.")
    options = set_up(parser)
    runs = Runs(options.records.resolve(), options.data.resolve(), options.device)
    if options.only:
        columns = [(name, factor) for name in options.only for factor in options.factors]
        rows = [
            [case]
            + [
                report.error(search.result(runs, search.default(case, *column), options.seeds))
                for column in columns
            ]
            for case in options.cases
        ]
        report.table(["case", *(f"{name} × {factor:g}" for name, factor in columns)], rows)
        return
    for case in options.cases:
        complete(runs, case, sorted({"adamw", *options.peers}), options.seeds)
    if options.one_pass:
        one_pass.table(runs)
        if options.plot:
            one_pass.plot(runs, options.plot)
        return
    outcomes = recorded.outcomes(runs)
    report.tables(outcomes)
    if options.plot:
        report.plot(outcomes, options.plot)


if __name__ == "__main__":
    main()
