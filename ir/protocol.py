"""The constants that decide how a plan is cut into messages, on which all ranks must agree.

The executor follows them, the cost model predicts from them, and ranks compare `PROTOCOL`.
"""

# Raise this whenever the same plan would lower to other messages or collectives, or reports change.
PROTOCOL_VERSION = 7
# A piece of this size is a message of its own. Smaller ones for one peer are packed together.
LARGE_PIECE_BYTES = 2**18
# If two shards overlap in more small pieces than this per index range, they travel as one array.
PIECES_PER_RANGE = 2
# NCCL copies byte by byte unless a buffer starts on a multiple of this.
ALIGNMENT = 16

PROTOCOL = f"{PROTOCOL_VERSION}.{LARGE_PIECE_BYTES}.{PIECES_PER_RANGE}.{ALIGNMENT}"
