#!/usr/bin/env python3
"""Types a page's commands into one shell, and fails unless they do what the page says.

Each `sh` block is typed as it stands. Every command must succeed, unless it ends in `# exits N`.
A block with `# repeat until` is typed again until it passes. The lines of a `text` block must be in
the output of the `sh` block before it, in order. In them, `...` stands for any text, and
the number of spaces does not matter.
"""

import argparse
import os
import re
import select
import signal
import subprocess
import sys
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

TOP = Path(__file__).resolve().parents[2]
TIMEOUT_SECONDS = 120
END = "<end of block>"


class PageError(Exception):
    """The page and the programs disagree."""


@dataclass
class Block:
    line: int
    commands: str
    output: str = ""


def read_blocks(page: str) -> list[Block]:
    blocks: list[Block] = []
    for found in re.finditer(r"^```(\w*)\n(.*?)^```$", page, re.MULTILINE | re.DOTALL):
        line = page.count("\n", 0, found.start()) + 1
        if found[1] == "sh":
            blocks.append(Block(line, found[2]))
        elif found[1] == "text" and blocks and not blocks[-1].output:
            blocks[-1].output = found[2]
        else:
            raise PageError(f"line {line}: this block is neither commands nor their output")
    if not blocks:
        raise PageError("it has no commands")
    return blocks


def squeeze(line: str) -> str:
    return " ".join(line.split())


def pattern(line: str) -> str:
    return ".*".join(map(re.escape, squeeze(line).split("...")))


def find_problem(block: Block, output: str) -> str | None:
    statuses = re.findall(r"<status (\d+)>", output)
    promised = re.findall(r"# exits (\d+)", block.commands)
    if statuses != promised:
        return f"commands failed with the statuses {statuses}, and the page says {promised}"
    lines = iter(re.sub(r"<status \d+>", "", output).splitlines())
    for wanted in filter(str.strip, block.output.splitlines()):
        if not any(re.fullmatch(pattern(wanted), squeeze(it)) for it in lines):
            return f"the output lacks the line {wanted!r}"
    return None


def type_block(shell: subprocess.Popen[bytes], block: Block, deadline: float) -> str:
    """A block may start or leave an inner shell, so each one sets the trap again."""
    assert shell.stdin and shell.stdout
    shell.stdin.write(f"trap 'echo \"<status $?>\"' ERR\n{block.commands}echo '{END}'\n".encode())
    output = b""
    while END.encode() not in output:
        if not select.select([shell.stdout], [], [], max(0, deadline - time.monotonic()))[0]:
            raise PageError(f"line {block.line}: the commands did not end\n{output.decode()}")
        if not (more := os.read(shell.stdout.fileno(), 65536)):
            raise PageError(f"line {block.line}: the shell has ended\n{output.decode()}")
        output += more
    return output.decode().partition(END)[0]


def check(shell: subprocess.Popen[bytes], block: Block) -> None:
    print(block.commands, end="", flush=True)
    last_try = time.monotonic() + TIMEOUT_SECONDS * ("# repeat until" in block.commands)
    while True:
        output = type_block(shell, block, time.monotonic() + TIMEOUT_SECONDS)
        problem = find_problem(block, output)
        if not problem or time.monotonic() >= last_try:
            break
        time.sleep(0.5)
    print(output, flush=True)
    if problem:
        raise PageError(f"line {block.line}: {problem}")


def run(blocks: list[Block]) -> None:
    environment = {name: it for name, it in os.environ.items() if not name.startswith("WEFT_")}
    # The outer namespaces keep a mistake in the page from this machine's network and mounts.
    with subprocess.Popen(
        ["unshare", "--map-root-user", "--net", "--mount", "bash"],
        bufsize=0,
        cwd=TOP,
        env=environment,
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        start_new_session=True,
    ) as shell:
        try:
            for block in blocks:
                check(shell, block)
        finally:
            with suppress(ProcessLookupError):
                os.killpg(shell.pid, signal.SIGKILL)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("page", nargs="?", type=Path, default=TOP / "docs/tutorial.md")
    page = parser.parse_args().page
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(143))
    try:
        run(read_blocks(page.read_text(encoding="utf-8-sig")))
    except PageError as error:
        print(f"{page}: {error}", file=sys.stderr)
        return 1
    return 0


if __name__ == "__main__":
    sys.exit(main())
