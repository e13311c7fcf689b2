"""The only modules of `api` that may use torch's private names. A lint rule enforces that."""
