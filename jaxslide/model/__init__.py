"""The cache, attention and the model: pure and traceable, with no files and no text."""
