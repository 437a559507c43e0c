"""Recommenders that correct for the biases in their logs."""

from distrec.api import load, retrain, train
from distrec.core.errors import DistrecError, InputError

__all__ = ["DistrecError", "InputError", "load", "retrain", "train"]
