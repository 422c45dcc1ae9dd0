"""From a checkpoint and its adapters to a patched NF4 model."""
