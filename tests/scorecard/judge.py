"""Decides whether an answer is right. It has no I/O and no clock."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from enum import StrEnum
from typing import Any

Json = Any


class Verdict(StrEnum):
    RIGHT = "right"
    UNKNOWN = "unknown"
    WRONG = "wrong"


@dataclass(frozen=True)
class Subject:
    """Each part is `NODE`, `NODE/PORT`, a rail, or the nodes of one side of a split."""

    kind: str
    parts: frozenset[str]

    def __str__(self) -> str:
        return " ".join([self.kind, *sorted(self.parts)])

    def admits(self, given: "Subject") -> bool:
        """The ends of a path may be given without their ports, but not with others."""
        if self.kind != "path" or given.kind != "path":
            return self == given
        nodes = {end.partition("/")[0] for end in self.parts}
        return nodes == {end.partition("/")[0] for end in given.parts} and all(
            "/" not in end or end in self.parts or end.partition("/")[0] in self.parts
            for end in given.parts
        )


def subject(text: str) -> Subject:
    """Reads what `Subject` prints, such as `port n3/eth1`."""
    kind, *parts = text.split()
    return Subject(kind, frozenset(parts))


@dataclass(frozen=True)
class Claim:
    id: str
    subject: Subject

    def __str__(self) -> str:
        return f"{self.id}: {self.subject}"

    @property
    def blames(self) -> bool:
        return self.id not in ("healthy", "unknown")


def read_claim(diagnosis: Json, aliases: Mapping[str, str]) -> Claim:
    """`aliases` gives one name to each node and port that has several, such as an address."""
    about = diagnosis.get("subject", {})

    def name(text: str) -> str:
        return aliases.get(text, text)

    def end(node: str, port: str) -> str:
        return "/".join(name(about[field]) for field in (node, port) if about.get(field))

    kind = about.get("kind", "").removeprefix("SUBJECT_KIND_").lower()
    if kind in ("node", "program"):
        parts = [name(about.get("node", ""))]
    else:
        parts = [end("node", "port"), end("peer", "peerPort")]
    parts += [",".join(sorted(map(name, group["nodes"]))) for group in about.get("groups", [])]
    return Claim(diagnosis["id"], Subject(kind, frozenset(filter(None, parts))))


@dataclass(frozen=True)
class Cause:
    """One fault. Any of its ids, with any of its subjects, names it."""

    ids: tuple[str, ...]
    subjects: tuple[Subject, ...]

    def __str__(self) -> str:
        return f"{' or '.join(self.ids)}: {' or '.join(map(str, self.subjects))}"

    def is_named_by(self, claim: Claim) -> bool:
        return claim.id in self.ids and any(it.admits(claim.subject) for it in self.subjects)


def cause(ids: str, *subjects: str) -> Cause:
    return Cause(tuple(ids.split()), tuple(map(subject, subjects)))


@dataclass(frozen=True)
class Expected:
    """With no causes, it is a control."""

    causes: Sequence[Cause] = ()
    # True statements that name only a part of a fault. They are neither right nor wrong.
    parts: Sequence[Cause] = ()
    # For a control in which weft cannot see that all is well.
    may_be_unknown: bool = False

    def __str__(self) -> str:
        nothing = "healthy or unknown" if self.may_be_unknown else "healthy"
        return "; ".join(map(str, self.causes)) or nothing

    def judge(self, claims: Iterable[Claim]) -> Verdict:
        claims = list(claims)
        true = [*self.causes, *self.parts]
        if any(it.blames and not any(one.is_named_by(it) for one in true) for it in claims):
            return Verdict.WRONG
        if self.causes:
            right = all(any(map(one.is_named_by, claims)) for one in self.causes)
        else:
            right = bool(claims) and all(it.id == "healthy" or self.may_be_unknown for it in claims)
        return Verdict.RIGHT if right else Verdict.UNKNOWN


@dataclass(frozen=True)
class Answer:
    # From the start of the injection until the command had printed this.
    seconds: float
    claims: Sequence[Claim]
    # The diagnoses as they were printed, or the error.
    text: str

    def __str__(self) -> str:
        return "; ".join(map(str, self.claims)) or "no answer"


def decide(expected: Expected, answers: Sequence[Answer]) -> tuple[Verdict, Answer]:
    """Gives the verdict on all the answers to one question, and the answer that it rests on."""
    for verdict in [Verdict.WRONG, Verdict.RIGHT] if expected.causes else [Verdict.WRONG]:
        for answer in answers:
            if expected.judge(answer.claims) == verdict:
                return verdict, answer
    return expected.judge(answers[-1].claims), answers[-1]
