"""Running requests: from a prompt and its options to a `Reply`, alone or among many."""
