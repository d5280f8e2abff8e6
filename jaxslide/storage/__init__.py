"""Folders of arrays that are written whole or not at all. Nothing here knows about Gemma."""
