"""Sequence encoders: MABSRec and the neural baselines."""
