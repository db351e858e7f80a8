"""The baselines: what a user would run instead of mtlspeech."""
