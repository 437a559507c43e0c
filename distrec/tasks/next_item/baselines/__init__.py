"""Baselines with no trainable parameters."""
