"""The Ray executor: data stages on Ray Data, and the training loop in Ray Train workers under DeepSpeed."""
