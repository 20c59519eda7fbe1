"""The scores as text, and the bar that they must meet."""

from collections.abc import Sequence
from statistics import median

from .judge import Verdict
from .row import Score

LEAST_SHARE_RIGHT = 0.95
MOST_MEDIAN_SECONDS = 15
INTRODUCTION = """# Scorecard rows

Each row of the [scorecard](../scorecard.md), with the time from the fault to each right answer.
`make scorecard ROWS=--page` writes this page from a run of every row.
"""


def is_control(score: Score) -> bool:
    return not score.question.expected.causes


def outcome(score: Score) -> str:
    return "false alarm" if is_control(score) and score.verdict == Verdict.WRONG else score.verdict


def seconds(score: Score) -> str:
    is_timed = score.verdict == Verdict.RIGHT and not is_control(score)
    return f"{score.answer.seconds:.1f} s" if is_timed else ""


def line(score: Score) -> str:
    text = f"{score.row.name:20} {score.question.name:28} {outcome(score):11} {seconds(score):>7}"
    if score.verdict == Verdict.RIGHT:
        return text.rstrip()
    return f"""{text}
    expected {score.question.expected}
    got {score.answer}, after {score.answer.seconds:.1f} s
    {score.answer.text}"""


def markdown(scores: Sequence[Score]) -> str:
    """One line for each row. A question that was not answered rightly has its verdict in bold."""
    lines = ["| Row | What happens | Cause | Answers |", "| --- | --- | --- | --- |"]
    for name in dict.fromkeys(score.row.name for score in scores):
        own = [score for score in scores if score.row.name == name]
        causes = own[0].question.expected.causes
        ids = dict.fromkeys(" or ".join(f"`{id}`" for id in it.ids) for it in causes)
        results = "; ".join(
            f"{it.question.name} "
            + (seconds(it) or "right" if it.verdict == Verdict.RIGHT else f"**{outcome(it)}**")
            for it in own
        )
        lines.append(f"| `{name}` | {own[0].row.fault} | {', '.join(ids) or 'None'} | {results} |")
    return "\n".join(lines)


def page(scores: Sequence[Score]) -> str:
    return f"{INTRODUCTION}\n{markdown(scores)}\n"


def totals(scores: Sequence[Score], judge_time: bool) -> tuple[str, list[str]]:
    """Gives the totals, and each way in which they miss the bar."""
    faults = [it for it in scores if not is_control(it)]
    controls = [it for it in scores if is_control(it)]

    def count(among: Sequence[Score], verdict: Verdict) -> int:
        return sum(it.verdict == verdict for it in among)

    right, unknown, wrong = (count(faults, verdict) for verdict in Verdict)
    clear, undecided, alarms = (count(controls, verdict) for verdict in Verdict)
    lines, misses = [], []
    if faults:
        # A question that was never answered rightly counts as the slowest.
        middle = median(
            it.answer.seconds if it.verdict == Verdict.RIGHT else float("inf") for it in faults
        )
        lines.append(
            f"Faults: {right} of {len(faults)} answers right ({right / len(faults):.1%}), "
            f"{unknown} unknown, {wrong} wrong. Median time: {middle:.1f} s."
        )
        if right < LEAST_SHARE_RIGHT * len(faults):
            misses.append(f"under {LEAST_SHARE_RIGHT:.0%} are right")
        if judge_time and middle > MOST_MEDIAN_SECONDS:
            misses.append(f"the median time is over {MOST_MEDIAN_SECONDS} s")
    if controls:
        lines.append(
            f"Controls: {clear} of {len(controls)} answers right, {undecided} unknown, "
            f"{alarms} false alarms."
        )
        if clear < LEAST_SHARE_RIGHT * len(controls):
            misses.append(f"under {LEAST_SHARE_RIGHT:.0%} of the controls are right")
    if wrong:
        misses.append("an answer is wrong")
    if alarms:
        misses.append("there is a false alarm")
    return "\n".join(lines), misses
