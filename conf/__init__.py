"""Hydra's config groups, installed as `torchlopt.conf`."""
