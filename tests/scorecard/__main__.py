"""Exits 1 if the answers miss the bar, or a row could not be run."""

import argparse
import signal
import sys
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, closing
from dataclasses import replace
from functools import partial
from pathlib import Path

from . import guest_rows, held_out_rows, job_rows, namespace_rows, report
from .guests import Guests
from .lab import Lab, LabError
from .namespaces import cluster
from .row import Pace, Row, Score, run_row

IN_NAMESPACES = namespace_rows.ROWS + held_out_rows.ROWS
IN_GUESTS = guest_rows.ROWS + job_rows.ROWS
ROWS = IN_NAMESPACES + IN_GUESTS
PAGE = Path(__file__).parents[2] / "docs/reference/scorecard.md"
# On a busy host, perftest's client can connect before its server listens for the second time.
# Only a failure of the lab is tried again, and never an answer.
TRIES = 3
FULL = Pace(watch_seconds=20, deadline_seconds=60)
# A busy machine may take long, and time is not judged.
SHORT = Pace(watch_seconds=10, deadline_seconds=120)


def read_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="scorecard",
        description=__doc__,
        epilog="rows:\n" + "\n".join(f"  {row.name:20} {row.fault}" for row in ROWS),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    add = parser.add_argument
    add("programs", type=Path, help="the folder of weftd, weftctl and weft-tracer")
    add("rows", nargs="*", metavar="ROW", help="run only the rows that begin so")
    add("--short", action="store_true", help="a few rows in namespaces, with no bar for the time")
    add("--lab", choices=["namespaces", "guests"], help="run only this lab's rows")
    add("--ask", default="", metavar="COMMAND", help="ask only the questions that begin so")
    add("--clusters", type=int, default=3, metavar="N", help="rows in namespaces at a time (3)")
    add("--markdown", action="store_true", help="end with a Markdown table of the rows")
    add("--page", action="store_true", help="write that table to docs/reference/scorecard.md")
    arguments = parser.parse_intermixed_args()
    if arguments.page and (arguments.rows or arguments.short or arguments.lab or arguments.ask):
        parser.error("--page needs every row and every question")
    for start in arguments.rows:
        if not any(row.name.startswith(start) for row in ROWS):
            parser.error(f"no row begins with {start!r}")
    if arguments.clusters < 1:
        parser.error("--clusters must be at least 1")
    return arguments


def choose(rows: list[Row], lab: str, arguments: argparse.Namespace) -> list[Row]:
    if arguments.lab not in (None, lab):
        return []
    return [
        replace(row, questions=questions)
        for row in rows
        if row.name.startswith(tuple(arguments.rows or [""]))
        and (not arguments.short or row.name in namespace_rows.SHORT)
        and (questions := [it for it in row.questions if it.name.startswith(arguments.ask)])
    ]


def score(
    make_lab: Callable[[str], AbstractContextManager[Lab]], pace: Pace, row: Row
) -> list[Score]:
    """Gives no scores if the row could not be run."""
    for _ in range(TRIES):
        try:
            with make_lab(row.layout) as lab:
                try:
                    scores = run_row(lab, row, pace)
                except LabError as error:
                    raise LabError(f"{error}\n{lab.logs()}") from None
        except LabError as error:
            print(f"{row.name:20} could not be run: {error}", flush=True)
        else:
            print("\n".join(map(report.line, scores)), flush=True)
            return scores
    return []


def main() -> int:
    arguments = read_arguments()
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(143))
    pace = SHORT if arguments.short else FULL
    in_namespaces = choose(IN_NAMESPACES, "namespaces", arguments)
    with ThreadPoolExecutor(arguments.clusters) as pool:
        make_cluster = partial(cluster, arguments.programs)
        results = list(pool.map(partial(score, make_cluster, pace), in_namespaces))
    with closing(Guests(arguments.programs)) as guests:
        results += [score(guests.lab, pace, it) for it in choose(IN_GUESTS, "guests", arguments)]

    scores = [it for result in results for it in result]
    totals, misses = report.totals(scores, judge_time=not arguments.short)
    if not results or not all(results):
        misses.append("a row could not be run" if results else "no row was chosen")
    elif arguments.page:
        PAGE.write_text(report.page(scores))
    if arguments.markdown:
        print(f"\n{report.markdown(scores)}")
    print(f"\n{totals}")
    print(f"The bar is missed: {'; '.join(misses)}." if misses else "The bar is met.")
    return 1 if misses else 0


if __name__ == "__main__":
    sys.exit(main())
