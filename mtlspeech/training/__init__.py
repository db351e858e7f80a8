"""Training with Lightning, from a `TrainConfig` to a finished run directory."""
