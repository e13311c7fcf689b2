"""Prices a model's weight sync from its transformers config, without any weights."""
