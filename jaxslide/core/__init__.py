"""Plain functions and values: config, ring arithmetic, int8 rounding, sampling and sharding."""
