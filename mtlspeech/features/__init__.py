"""Frontends, which compute frame features from waveforms, and the feature cache."""
