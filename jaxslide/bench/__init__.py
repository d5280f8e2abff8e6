"""What `jaxslide bench` does: checks and timings on the attached device, with nothing but JAX."""
