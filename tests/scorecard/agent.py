"""Runs in a guest. Each line on its serial port is a script, which it runs and answers."""

import glob
import json
import os
import subprocess
import sys
from threading import Lock, Thread


def main(folder: str, timeout: float) -> None:
    port = os.open(glob.glob("/dev/vport*p1")[0], os.O_RDWR)
    replies, lock = open(port, "w", closefd=False), Lock()  # noqa: SIM115 (it is never closed)

    def serve(number: int, script: str) -> None:
        try:
            done = subprocess.run(
                ["bash", "-c", script], cwd=folder, capture_output=True, timeout=timeout
            )
            output, errors = (it.decode(errors="replace") for it in (done.stdout, done.stderr))
            reply = [number, done.returncode, output, errors]
        except subprocess.TimeoutExpired:
            reply = [number, 124, "", f"it took over {timeout} s"]
        with lock:
            print(json.dumps(reply), file=replies, flush=True)

    os.makedirs(folder)
    with open(port, closefd=False) as orders:
        serve(0, "true")
        for order in orders:
            Thread(target=serve, args=json.loads(order)).start()


if __name__ == "__main__":
    main(sys.argv[1], float(sys.argv[2]))
