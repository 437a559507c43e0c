"""Scoring models on held-out events."""
