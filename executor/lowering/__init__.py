"""Turns a plan into one rank's program: first its transfer lists, then calls and copies."""
