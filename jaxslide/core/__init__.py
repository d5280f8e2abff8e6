"""Plain functions and values: config, ring arithmetic, weight roles, quantization and sharding."""
