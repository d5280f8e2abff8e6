"""Compiled loops over the model."""
