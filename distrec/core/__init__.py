"""Infrastructure that every layer uses: storage, arrays, telemetry, errors and collectives."""
