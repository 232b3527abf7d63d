"""Losses as K-FAC sees them, and the probes of their curvature."""
