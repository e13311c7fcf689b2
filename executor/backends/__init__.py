"""Array libraries and transports that run a program."""
