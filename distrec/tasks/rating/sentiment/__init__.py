"""SCS, the sentiment model that scores reviews."""
