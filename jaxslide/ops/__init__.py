"""Attention, products, sampling and cache writes: the only code that knows a back end."""
