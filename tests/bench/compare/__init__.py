"""Runs weft and its peers in turn on the same work. docs/performance.md gives the method."""

import sys
from pathlib import Path

# Where tests/setup puts the API's modules.
sys.path.append(str(Path(sys.prefix, "api")))
