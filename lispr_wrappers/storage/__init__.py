"""Atomic archives, serialization and format versions."""
