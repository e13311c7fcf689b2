"""Bridges to other libraries. Each loads its library, so import it only when needed."""
