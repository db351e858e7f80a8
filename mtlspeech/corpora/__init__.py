"""Corpus files to utterances, and utterances to splits."""
