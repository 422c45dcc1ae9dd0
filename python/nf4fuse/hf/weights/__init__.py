"""Which weights stay floats, where they lie, whether they fit, and random ones."""
