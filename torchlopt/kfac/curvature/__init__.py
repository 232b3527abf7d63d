"""The curvature matrix: measuring it, summing it over batches and ranks, and inverting it."""
