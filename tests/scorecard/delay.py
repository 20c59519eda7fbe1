"""`delay.py TAP SECONDS` gives back each frame that is sent to a TAP interface, that much later.

It stands in for netem, which many kernels lack.
"""

import fcntl
import os
import select
import struct
import sys
import time
from collections import deque

TUNSETIFF = 0x400454CA
TAP_WITHOUT_HEADER = 0x1002


def main(name: str, seconds: float) -> None:
    tap = os.open("/dev/net/tun", os.O_RDWR)
    fcntl.ioctl(tap, TUNSETIFF, struct.pack("16sH22x", name.encode(), TAP_WITHOUT_HEADER))
    held: deque[tuple[float, bytes]] = deque(maxlen=10_000)
    while True:
        if select.select([tap], [], [], max(0, held[0][0] - time.monotonic()) if held else None)[0]:
            held.append((time.monotonic() + seconds, os.read(tap, 65_536)))
        while held and held[0][0] <= time.monotonic():
            os.write(tap, held.popleft()[1])


if __name__ == "__main__":
    main(sys.argv[1], float(sys.argv[2]))
