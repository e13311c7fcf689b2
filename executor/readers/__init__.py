"""Runs one-sided reads: from a publisher over gloo or NIXL, and from files. These load torch."""
