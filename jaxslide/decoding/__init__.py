"""From a `Prompt` and `Settings` to tokens: `start`, then `advance`."""
