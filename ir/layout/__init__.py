"""Layouts say which elements of a tensor each rank holds."""
