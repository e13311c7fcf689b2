"""Runs a function on meta tensors, and follows where each of their elements goes."""
