"""Settings: their types, defaults and sources."""
