"""Task-independent inference: top-k retrieval, filters and the base `Recommender`."""
