"""Envs, and the sources that go with them."""
