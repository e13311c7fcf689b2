"""The cost model, and the lower bound that is printed beside it."""
