"""From prompts to scores and completions: one scheduler, over the engine or over transformers."""
