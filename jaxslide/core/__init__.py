"""Plain functions and values: configuration, ring arithmetic and sampling."""
