"""Training with optax: state in, state out."""
