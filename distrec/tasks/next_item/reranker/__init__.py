"""The reranker, which rescores retrieved candidates from counts, item attributes, times and trends."""
