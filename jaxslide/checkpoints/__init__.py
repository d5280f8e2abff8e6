"""`load`, `save` and `convert`, and saved caches.

`sources` finds the files, and `reading` makes a lazy `Checkpoint` of them with one of the
`formats`. `adapters` and `precision` change a checkpoint while it is still unread. `load` then puts
it on devices, or `writing` in a folder.
"""
