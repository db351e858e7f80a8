"""Metrics, their confidence intervals, and Viterbi decoding."""
