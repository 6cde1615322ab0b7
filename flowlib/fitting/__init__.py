"""Ways to train a flow. Each returns a `Fit`."""
