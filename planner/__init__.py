"""Finds the cheapest plan for a pair of layouts. Pure Python and NumPy."""
