"""A destination's writer pool: from a checked batch to files under their final names."""
