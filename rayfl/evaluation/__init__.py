"""Scores models on clients, and reduces the scores to metrics."""
