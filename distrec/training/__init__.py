"""The training loop, its data loaders and optimizers, and state that is the same at any worker count."""
