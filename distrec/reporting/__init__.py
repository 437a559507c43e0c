"""Self-contained HTML reports, rendered from metrics only."""
