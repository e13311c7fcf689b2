"""Proposes routes: the layouts that a tensor may pass through."""
