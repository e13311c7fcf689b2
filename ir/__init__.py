"""Layouts, steps and plans as data, with their geometry and the verifier."""
