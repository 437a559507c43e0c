"""The ids of the training, validation and test splits, which both tasks store per row."""

TRAIN, VALIDATION, TEST = 0, 1, 2
HELD_OUT_SPLITS = {"validation": VALIDATION, "test": TEST}
