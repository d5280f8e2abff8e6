"""Plain functions and values: config, ring arithmetic, `Sampler`, quantization and sharding."""
