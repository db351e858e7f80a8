"""Speaker-independent vowel recognition with a pattern-block network."""
