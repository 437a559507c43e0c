"""Saved models and the versioned registry."""
