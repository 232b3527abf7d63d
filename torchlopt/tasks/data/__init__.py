"""Reading data, and drawing batches from it."""
