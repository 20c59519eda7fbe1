"""A row, the words that rows are written in, and how one is run.

To add a row, put it in one of the `*_rows.py` files, with the ids and subjects that it accepts.
"""

import json
import re
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from threading import Event

from .judge import Answer, Cause, Expected, Verdict, decide, read_claim
from .lab import Lab, LabError, side_by_side, wait_until

Step = Callable[[Lab], object]
# Says whether a fault is in effect, without asking weft.
Witness = Callable[[Lab], bool]


@dataclass(frozen=True)
class Question:
    name: str
    # None for the operator's host.
    host: str | None
    # Prints a response in JSON. $nodes is the list for --nodes.
    script: str
    expected: Expected


@dataclass(frozen=True)
class Row:
    name: str
    fault: str
    questions: Sequence[Question]
    # These run before the clock starts.
    prepare: Sequence[Step] = ()
    inject: Sequence[Step] = ()
    # These run while the questions are asked.
    meanwhile: Sequence[Step] = ()
    # Must be false before the injection, and true after it.
    witness: Witness | None = None
    # One of the lab's ways to be cabled.
    layout: str = "usual"


@dataclass(frozen=True)
class Score:
    row: Row
    question: Question
    verdict: Verdict
    answer: Answer


@dataclass(frozen=True)
class Pace:
    # Answers are judged for at least this long, since a wrong one may follow a right one.
    watch_seconds: float
    deadline_seconds: float


def on(hosts: str, script: str) -> Step:
    """Runs it on each of these hosts at once."""
    return lambda lab: side_by_side(partial(lab.hosts[it].run, script) for it in hosts.split())


def pause(seconds: float) -> Step:
    return lambda _: time.sleep(seconds)


def holds(host: str, script: str) -> Witness:
    return lambda lab: lab.hosts[host].attempt(script).status == 0


def every(*witnesses: Witness) -> Witness:
    return lambda lab: all(witness(lab) for witness in witnesses)


def pings(host: str, address: str, options: str, test: Callable[[float, float], bool]) -> Witness:
    """`test` gets the share of pings that were lost, and the least round trip in ms."""

    def witness(lab: Lab) -> bool:
        shown = lab.hosts[host].attempt(f"busybox ping -q -W 1 -i 0.01 {options} {address}").output
        counts = re.search(r"(\d+) packets transmitted, (\d+) packets received", shown)
        least = re.search(r"min/avg/max = ([\d.]+)", shown)
        lost = 1 - int(counts[2]) / int(counts[1]) if counts else 1
        return test(lost, float(least[1]) if least else 0)

    return witness


def answers(host: str, address: str, size: int = 56) -> Witness:
    return pings(host, address, f"-c 5 -s {size}", lambda lost, _: lost < 1)


def silent(host: str, address: str, size: int = 56) -> Witness:
    return pings(host, address, f"-c 5 -s {size}", lambda lost, _: lost == 1)


def lossy(host: str, address: str) -> Witness:
    return pings(host, address, "-c 300", lambda lost, _: 0.01 <= lost < 0.9)


def mesh(*causes: Cause, parts: Sequence[Cause] = (), may_be_unknown: bool = False) -> Question:
    script = "weftctl --nodes $nodes -o json mesh"
    return Question("mesh", None, script, Expected(causes, parts, may_be_unknown))


def diagnose(
    host: str, peer: str, *causes: Cause, parts: Sequence[Cause] = (), may_be_unknown: bool = False
) -> Question:
    script = f"weftctl -o json diagnose {peer}"
    return Question("diagnose", host, script, Expected(causes, parts, may_be_unknown))


def ask(lab: Lab, question: Question, start: float) -> Answer:
    host = lab.hosts[question.host] if question.host else lab.operator
    finished = host.attempt(f"nodes={lab.nodes}\n{question.script}")
    seconds = time.monotonic() - start
    try:
        response = json.loads(finished.output)
    except json.JSONDecodeError:
        response = {}
    found = [response["diagnosis"]] if "diagnosis" in response else response.get("diagnoses", [])
    text = json.dumps(found) if found else (finished.errors or finished.output)[:1000].strip()
    return Answer(seconds, [read_claim(it, lab.aliases) for it in found], text)


def run_row(lab: Lab, row: Row, pace: Pace) -> list[Score]:
    for step in row.prepare:
        step(lab)
    if row.witness and row.witness(lab):
        raise LabError("the fault was in effect before it was injected")
    start = time.monotonic()
    for step in row.inject:
        step(lab)
    acted, over = Event(), Event()

    def poll(question: Question) -> Score:
        seen: list[Answer] = []
        while True:
            seen.append(ask(lab, question, start))
            verdict, answer = decide(question.expected, seen)
            if over.is_set() or (acted.is_set() and verdict != Verdict.UNKNOWN):
                return Score(row, question, verdict, answer)
            over.wait(1)

    with ThreadPoolExecutor(len(row.questions)) as pool:
        scores = [pool.submit(poll, question) for question in row.questions]
        try:
            for step in row.meanwhile:
                step(lab)
            settled = time.monotonic()
            if row.witness:
                wait_until("the fault to take effect", partial(row.witness, lab))
            time.sleep(max(0, settled + pace.watch_seconds - time.monotonic()))
            acted.set()
            deadline = settled + pace.deadline_seconds
            while time.monotonic() < deadline and not all(it.done() for it in scores):
                time.sleep(0.1)
        finally:
            over.set()
        return [score.result() for score in scores]
