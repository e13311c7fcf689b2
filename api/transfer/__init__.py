"""Moves many named tensors into existing ones."""
