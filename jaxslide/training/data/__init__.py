"""Training data: from records in many formats to batches of ids, with what to learn marked."""
