"""Runs LISPR and its baselines over tasks and seeds, and summarises the runs."""
