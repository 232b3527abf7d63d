"""The `torchlopt` command: Hydra configs, progress bars and TensorBoard logs."""
