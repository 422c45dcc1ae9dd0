"""The names under which older pickles know our results."""
