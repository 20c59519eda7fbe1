"""weft against itself, as it grows."""

from .rows import Row

ROWS: list[Row] = []
