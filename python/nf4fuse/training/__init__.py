"""The log-probabilities of a batch's labels, with gradients, and trainers that use them."""
