"""The Hydra layer: overrides, config composition and sweeps."""
