"""Random loss of single UDP datagrams, on the loopback of the lab's own network namespace."""

import json
import math
import sys
from collections.abc import Iterator
from contextlib import contextmanager

from .hosts import Command, Failure, Host

DATAGRAM = 1472
UDP_HEADER = 8
RULES = """
table inet loss {{
    counter seen {{}}; counter full {{}}; counter longer {{}}; counter dropped {{}};
    chain input {{
        type filter hook input priority 0;
        meta l4proto != udp accept;
        counter name seen;
        udp length {full} counter name full;
        udp length > {full} counter name longer;
        numgen random mod 100 < {percent} counter name dropped drop;
    }};
}}
"""


@contextmanager
def losing(host: Host, percent: int, who: str) -> Iterator[None]:
    """Fails afterwards unless the rule saw single datagrams, and dropped its share of them."""
    [link] = json.loads(host.run(Command(["ip", "-json", "-details", "link", "show", "lo"])))
    # Loopback would otherwise pass a whole offloaded batch, to be dropped or received as one.
    host.run(Command(["ip", "link", "set", "lo", "gso_max_segs", 1]))
    host.run(Command(["nft", RULES.format(full=DATAGRAM + UDP_HEADER, percent=percent)]))
    try:
        yield
        listed = json.loads(host.run(Command(["nft", "--json", "list counters table inet loss"])))
    finally:
        host.run(Command(["nft", "delete table inet loss"]))
        host.run(Command(["ip", "link", "set", "lo", "gso_max_segs", link["gso_max_segs"]]))
    counters = (item["counter"] for item in listed["nftables"] if "counter" in item)
    count = {counter["name"]: counter["packets"] for counter in counters}
    report = f"{who}: datagrams {count}"
    print(report, file=sys.stderr, flush=True)
    expected = count["seen"] * percent / 100
    if count["longer"] > 0 or count["full"] == 0:
        raise Failure(f"{report}, where the longest should have {DATAGRAM} bytes")
    if abs(count["dropped"] - expected) > 5 * math.sqrt(expected):
        raise Failure(f"{report}, where about {expected:.0f} should be dropped")
