"""What the kernels of all rules share: their interface, their checks, and the choice among them."""
