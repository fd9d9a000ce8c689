"""Statistics, tables and plots of finished runs."""
