"""Recipes that are installed with the package."""
