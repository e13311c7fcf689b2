"""Index sets, shard tables and their overlaps, computed without listing single elements."""
