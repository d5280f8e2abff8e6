"""The cache, the layers and the model: pure and traceable, with no files and no text."""
