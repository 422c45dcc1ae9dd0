"""The transformers runner: any causal model, through its own forward, on padded batches."""
