"""Logged steps of a plant: reading, validation and replay of the sources."""
