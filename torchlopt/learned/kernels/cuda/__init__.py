"""The Triton code that all rules share."""
