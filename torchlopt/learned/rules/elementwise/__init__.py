"""The rules that run one small MLP at every element, and their kernels."""
