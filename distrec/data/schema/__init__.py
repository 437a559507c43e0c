"""Column names, and the parsing of their values."""
