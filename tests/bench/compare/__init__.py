"""Runs weft and its peers in turn on the same work. docs/performance.md gives the method."""
