"""The per-element rules in Triton."""
