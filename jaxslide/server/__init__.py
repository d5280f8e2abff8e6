"""The HTTP API, in OpenAI's forms. It needs the `serve` extra."""
