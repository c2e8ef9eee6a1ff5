"""Node versions, the edge log and the pair history, which features and extraction both read."""
