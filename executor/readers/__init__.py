"""Runs one-sided reads: from files, and from another process with NIXL. These load torch."""
