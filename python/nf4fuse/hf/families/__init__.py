"""One record for each family of models that is fused."""
