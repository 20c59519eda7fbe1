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
    return f"{middle} {unit} ({low} to {high})"


def ratio(row: Row, samples: Samples) -> float:
    best = min if row.lower_is_better else max
    return median(samples.weft) / best(median(figures) for figures in samples.peers.values())


def holds(row: Row, samples: Samples) -> bool:
    found = median(samples.weft) if row.absolute else ratio(row, samples)
    return found <= row.target if row.lower_is_better else found >= row.target


def line(row: Row, samples: Samples) -> str:
    others = samples.peers | {f"Floor, {name}": each for name, each in samples.floors.items()}
    target = f"{'≤' if row.lower_is_better else '≥'} {row.target:,g}"
    target += f" {row.unit}" if row.absolute else ""
    cells = [
        f"`{row.name}`",
        row.work,
        summary(samples.weft, row.unit),
        ". ".join(f"{name}: {summary(figures, row.unit)}" for name, figures in others.items()),
        f"**{three_figures(ratio(row, samples))}**" if samples.peers else "",
        target if holds(row, samples) else f"{target}, **missed**",
    ]
    return f"| {' | '.join(cells)} |"
