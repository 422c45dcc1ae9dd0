"""The engine: a described model, on flat batches and a paged cache, with no Python per block."""
