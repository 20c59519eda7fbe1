"""Injects faults in the labs, asks weft for their causes, and scores the answers."""
