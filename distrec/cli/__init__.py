"""The command line. Slow imports are inside the commands, which keeps `--help` fast."""
