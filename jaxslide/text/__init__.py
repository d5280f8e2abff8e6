"""Making a prompt and reading a reply. Nothing here runs a model.

A prompt goes through `messages` (any dialect to one), `rendering` (the chat template) and
`encoding` (ids and pixels). A reply comes back through `detokenizer` and `tools`, and `grammar`
limits what it may say. `vocabulary` and `templates` hold what all of those know of a tokenizer.
"""
