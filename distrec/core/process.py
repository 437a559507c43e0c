"""Process-wide settings for distrec's own entry points. The library API does not apply them."""

import gc


def raise_gc_threshold() -> None:
    """Collect garbage less often: imports and Numba create a million long-lived objects, which are slow to scan."""
    gc.set_threshold(100_000)
