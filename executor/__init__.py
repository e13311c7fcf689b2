"""Lowers a plan to one rank's program and runs it."""
