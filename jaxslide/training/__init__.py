"""Training with optax.

`data` makes a `Batch` of records, `losses` scores it, and `step` takes a `TrainState` to the next.
`finetune` is a whole run on top of those: a `recipe`, the `loop` with its `metrics`, and the
`run_folder` that it keeps, which only a run with the same `run_identity` may resume.
"""
