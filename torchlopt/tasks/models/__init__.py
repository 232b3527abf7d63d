"""The architectures and losses of the shipped tasks."""
