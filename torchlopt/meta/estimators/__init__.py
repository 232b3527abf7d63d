"""The estimators of a meta-gradient."""
