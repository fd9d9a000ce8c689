"""Training runs that are described in YAML, and the zoo."""
