"""Redistributes DTensor, ShardTensor and ShardedTensor, and patches DTensor."""
