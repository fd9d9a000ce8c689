"""Controllers, and the envs that they run beside."""
