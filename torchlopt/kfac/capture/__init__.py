"""Finding a model's layers, and recording their inputs and the gradients at their outputs."""
