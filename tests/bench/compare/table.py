"""Turns samples into the table of docs/performance.md."""

import math
from statistics import median

from .rows import Row, Samples

HEADER = "| Row | Work | weft | Peer | Ratio | Target |\n| --- | --- | --- | --- | --- | --- |"


def three_figures(value: float) -> str:
    decimals = 2 - math.floor(math.log10(value)) if value > 0 else 0
    return f"{round(value, decimals):,.{max(decimals, 0)}f}"


def summary(figures: list[float], unit: str) -> str:
    low, middle, high = (three_figures(pick(figures)) for pick in (min, median, max))
    return f"{middle} {unit}" + (f" ({low} to {high})" if len(figures) > 1 else "")


def best(row: Row, sides: dict[str, list[float]]) -> tuple[str, list[float]]:
    pick = min if row.lower_is_better else max
    return pick(sides.items(), key=lambda side: median(side[1]))


def ratio(row: Row, samples: Samples) -> float:
    return median(best(row, samples.weft)[1]) / median(best(row, samples.peers)[1])


def holds(row: Row, samples: Samples) -> bool:
    found = median(best(row, samples.weft)[1]) if row.absolute else ratio(row, samples)
    return found <= row.target if row.lower_is_better else found >= row.target


def line(row: Row, samples: Samples) -> str:
    def shown(sides: dict[str, list[float]]) -> str:
        name, figures = best(row, sides)
        return f"{name}: {summary(figures, row.unit)}"

    target = f"{'≤' if row.lower_is_better else '≥'} {row.target:,g}"
    target += f" {row.unit}" if row.absolute else ""
    cells = [
        f"`{row.name}`",
        row.work,
        shown(samples.weft).removeprefix("weft: "),
        ". ".join(shown(sides) for sides in (samples.peers, samples.others) if sides),
        f"**{three_figures(ratio(row, samples))}**" if samples.peers else "",
        target if holds(row, samples) else f"{target}, **missed**",
    ]
    return f"| {' | '.join(cells)} |"
