"""Auto at its defaults against tuned peers. It makes the runs that are not yet on record."""

import argparse
from pathlib import Path

from benchmarks.convergence import headline, one_pass, report, search
from benchmarks.convergence.cases import CASES, LONG, ONE_PASS, WIDTHS
from benchmarks.convergence.optimizers import OURS, RIVALS
from benchmarks.convergence.runs import RECORDS, Runs
from benchmarks.timing import set_up


def outcome(runs: Runs, case: str, seeds: int) -> report.Outcome:
    results = search.compare(runs, case, seeds)
    goals = {name: results[name].mean("validation") for name in RIVALS}
    steps = {
        name: search.share_of_steps(runs, results["auto"], goal, seeds)
        for name, goal in [("adamw", goals["adamw"]), ("best", min(goals.values()))]
    }
    return report.Outcome(results, steps, runs.timing(case))


def against_adamw(runs: Runs, case: str, seeds: int) -> list[str]:
    jobs = search.tuned(runs, case, "adamw"), search.default(case, "auto")
    adamw, auto = (search.result(runs, job, seeds) for job in jobs)
    steps = search.share_of_steps(runs, auto, adamw.mean("validation"), seeds)
    return [case, report.error(adamw), report.error(auto), report.share(steps)]


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.convergence", description=__doc__)
    parser.add_argument("data", type=Path, help="A folder of data sets; see docs/benchmarks.md.")
    parser.add_argument("--records", type=Path, default=RECORDS, help="A new file starts afresh.")
    parser.add_argument(
        "--cases",
        nargs="+",
        choices=CASES,
        default=[x for x in CASES if x not in WIDTHS | ONE_PASS | LONG],
    )
    parser.add_argument("--seeds", type=int, default=1, help="At least so many, after tuning.")
    parser.add_argument("--plot", type=Path, help="Write the plot to this file.")
    parser.add_argument("--only", nargs="+", choices=OURS, help="Just these, with no peer.")
    parser.add_argument("--factors", nargs="+", type=float, default=[1], help="On their rates.")
    parser.add_argument("--widths", action="store_true", help="A narrow and a wide network.")
    parser.add_argument("--long", action="store_true", help="Runs of 20,000 steps.")
    parser.add_argument("--one-pass", action="store_true", help="What is on record; no new run.")
    parser.add_argument("--headline", action="store_true", help="All cases, likewise.")
    options = set_up(parser)
    runs = Runs(options.records.resolve(), options.data.resolve(), options.device)
    if options.headline:
        headline.table(runs)
        return
    if options.one_pass:
        one_pass.table(runs)
        if options.plot:
            one_pass.plot(runs, options.plot)
        return
    if options.widths or options.long:
        cases = [*WIDTHS] * options.widths + [*LONG] * options.long
        rows = [against_adamw(runs, case, options.seeds) for case in cases]
        report.table(["case", "adamw", "auto", "steps to AdamW's"], rows)
        return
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
    outcomes = {case: outcome(runs, case, options.seeds) for case in options.cases}
    report.tables(outcomes)
    if options.plot:
        report.plot(outcomes, options.plot)


if __name__ == "__main__":
    main()
