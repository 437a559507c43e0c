"""From raw input to a finished run, on either engine."""
