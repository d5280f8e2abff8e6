"""Plain functions and values: configuration, ring arithmetic, int8 rounding and sampling."""
