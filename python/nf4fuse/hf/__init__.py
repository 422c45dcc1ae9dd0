"""Loads, describes, patches and splits transformers models. The extra is imported on first use."""
