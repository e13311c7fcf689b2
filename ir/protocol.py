"""What both ends of a message must agree on, beyond the plan. Ranks compare all of it.

The executor follows these figures, and the cost model predicts from them.
"""

# Raise this whenever the same plan would lower to other messages or collectives, or reports change.
PROTOCOL_VERSION = 4
# A piece of this size is a message of its own. Smaller ones for one peer are packed together.
LARGE_PIECE_BYTES = 2**18
# Where two shards share more small pieces than this for each range, those travel as one array.
PIECES_PER_RANGE = 2
# NCCL copies byte by byte unless a buffer starts on a multiple of this.
ALIGNMENT = 16

PROTOCOL = f"{PROTOCOL_VERSION}.{LARGE_PIECE_BYTES}.{PIECES_PER_RANGE}.{ALIGNMENT}"
