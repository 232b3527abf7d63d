"""Helm in Triton."""
