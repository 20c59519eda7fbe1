#!/usr/bin/env python3
"""Writes docs/reference/limits.md from the constants in the Rust sources.

A constant gets a row for each paragraph of this form in its doc comment:

    /// Limit (HTTP): Size of a request.
    /// Past it: The connection is closed.
    const MAX_BUFFER_BYTES: usize = 64 << 10;

The name in brackets is one of SECTIONS, and the value is the constant's own. A number is shown as
bytes if the description starts with one of BYTE_WORDS.
"""

import argparse
import ast
import operator
import re
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

TOP = Path(__file__).resolve().parents[2]
PAGE = TOP / "docs/reference/limits.md"
INTRODUCTION = """\
# Limits

These are the fixed limits that a user or a peer can reach, chosen for clusters of 4,000 to 40,000
nodes. [Settings](settings.md) has the adjustable ones. Words in capitals are
[error reasons](errors.md) or gRPC codes. A *caller* is a user, a certificate's name, or a remote
address without TLS. Each process of root or of weftd's user is a caller of its own.
`make reference` writes this page from the code.
"""
SECTIONS = (
    "gRPC connections",
    "gRPC calls",
    "HTTP",
    "Threads and lookups",
    "Listeners and connections",
    "Transfers",
    "Regions",
    "Benchmarks",
    "Tests of a path",
    "Jobs",
    "The tracer",
    "Messaging",
    "The mesh",
    "Paths",
    "ibacm",
    "Files",
    "The database",
    "Events and logs",
    "weftctl",
)
BYTE_WORDS = ("Size ", "Length ", "Bytes ", "Memory ")

CONSTANT = re.compile(r"^((?: *///.*\n)*) *(?:pub\S* )?const (\w+): ([\w:]+) =([^;]+);", re.M)
LIMIT = re.compile(r"Limit \(([^)]+)\): (.+?)\. Past it: (.+)")
MILLISECONDS = {"millis": 1, "secs": 1000, "seconds": 1000, "mins": 60_000, "hours": 3_600_000}
OPERATORS: dict[type[ast.operator], Callable[[int, int], int]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.LShift: operator.lshift,
}


@dataclass(frozen=True)
class Constant:
    file: Path
    comment: str
    name: str
    type: str
    expression: str


def evaluate(constant: Constant, constants: list[Constant]) -> int:
    """The constant's value. A duration is in milliseconds."""

    def value(node: ast.expr) -> int:
        match node:
            case ast.Constant(int(number) | float(number)) if number == int(number):
                return int(number)
            case ast.BinOp(left, operation, right) if type(operation) in OPERATORS:
                return OPERATORS[type(operation)](value(left), value(right))
            case ast.Call(ast.Name(unit), [count]) if unit in MILLISECONDS:
                return value(count) * MILLISECONDS[unit]
            case ast.Name(name):
                # Imports are not followed, so namesakes in other files must all agree.
                named = [it for it in constants if it.name == name]
                named = [it for it in named if it.file == constant.file] or named
                values = {evaluate(it, constants) for it in named}
                if len(values) == 1:
                    return values.pop()
        raise ValueError(f"cannot evaluate `{ast.unparse(node)}`")

    expression = re.sub(r"\w+::(from_)?| as \w+", "", constant.expression.strip())
    return value(ast.parse(expression, mode="eval").body)


def show(number: int, constant: Constant, what: str) -> str:
    """The number in the largest unit that divides it. A minute is shown as 60 s."""
    if constant.type.endswith("Duration"):
        units = {" days": 86_400_000, " h": 3_600_000, " min": 60_000, " s": 1000, " ms": 1}
        units.pop({60_000: " min", 86_400_000: " days"}.get(number, ""), None)
    elif what.startswith(BYTE_WORDS):
        units = {" GiB": 1 << 30, " MiB": 1 << 20, " KiB": 1 << 10, " bytes": 1}
    else:
        units = {"": 1}
    return next(f"{number // size:,}{unit}" for unit, size in units.items() if number % size == 0)


def rows(constant: Constant, constants: list[Constant]) -> Iterator[tuple[str, str]]:
    """Each limit in the constant's comment, as its section and its row."""
    for paragraph in re.sub(r"(?m)^ */// ?", "", constant.comment).split("\n\n"):
        if "Limit (" not in paragraph:
            continue
        limit = LIMIT.fullmatch(" ".join(paragraph.split()))
        if not limit or limit[1] not in SECTIONS:
            raise ValueError("expected `Limit (SECTION): What. Past it: Effect.` as a paragraph")
        section, what, effect = limit.groups()
        value = show(evaluate(constant, constants), constant, what)
        yield section, f"| {what} | {value} | {effect} |\n"


def page() -> str:
    constants = []
    for file in sorted([*TOP.glob("dataplane/*/src/**/*.rs"), *TOP.glob("services/*/src/**/*.rs")]):
        text = file.read_text(encoding="utf-8")
        found = [Constant(file, *parts) for parts in CONSTANT.findall(text)]
        if text.count("// Limit (") != sum(it.comment.count("// Limit (") for it in found):
            sys.exit(f"{file}: a `Limit` comment is not directly above a constant")
        constants += found
    tables = dict.fromkeys(SECTIONS, "| What | Limit | Past the limit |\n| --- | --- | --- |\n")
    for constant in constants:
        try:
            for section, row in rows(constant, constants):
                tables[section] += row
        except (SyntaxError, ValueError) as error:
            sys.exit(f"{constant.file}: {constant.name}: {error}")
    return INTRODUCTION + "".join(f"\n## {title}\n\n{table}" for title, table in tables.items())


def main() -> None:
    parser = argparse.ArgumentParser(description="Write docs/reference/limits.md.")
    parser.add_argument("--check", action="store_true", help="only fail if the page is stale")
    if not parser.parse_args().check:
        PAGE.write_text(page(), encoding="utf-8")
    elif PAGE.read_text(encoding="utf-8") != page():
        sys.exit("docs/reference/limits.md is stale: run `make reference`")


if __name__ == "__main__":
    main()
