"""The curvature as an object: fitting it, computing with it, and its file."""
