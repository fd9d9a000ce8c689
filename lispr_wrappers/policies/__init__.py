"""The main policy, and its saved form."""
