"""Checks a caller's arguments, and runs programs on a communicator."""
