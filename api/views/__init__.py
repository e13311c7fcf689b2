"""Ways to look at a plan."""
