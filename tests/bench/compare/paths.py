"""Paths, against ibacm."""

from .rows import Row

ROWS: list[Row] = []
