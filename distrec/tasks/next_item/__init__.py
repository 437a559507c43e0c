"""Next-item recommendation."""
