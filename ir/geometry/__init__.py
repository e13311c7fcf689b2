"""Index sets, tables of shards and their overlaps. Nothing is stored for each element."""
