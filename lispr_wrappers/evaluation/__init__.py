"""Rollouts, and the comparison of a policy with its source."""
