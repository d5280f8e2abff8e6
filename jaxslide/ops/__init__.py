"""Attention, products and cache writes: the only code that knows a back end."""
