"""One of two hosts, with two devices each: `host.py ADDRESS RANK MODEL OUT`."""

import json
import sys
from pathlib import Path

import jax
import numpy as np
import optax

import jaxslide

address, rank, folder, out = sys.argv[1:]
jax.config.update("jax_num_cpu_devices", 2)
jax.distributed.initialize(
    address, 2, int(rank), cluster_detection_method="deactivate", coordinator_bind_address=address
)
# Transposed, so that the weights are split between the hosts.
mesh = jax.sharding.Mesh(np.reshape(jax.devices(), (2, 2)).T, ("data", "model"))
model, tokenizer = jaxslide.load(folder, mesh=mesh), jaxslide.load_tokenizer(folder)
assert not model.params["embed_tokens"]["weight"].is_fully_addressable

results = {"prompts": [list(range(5, 25)), [2, 9]], "refused": False}
generated = jaxslide.generate(model, results["prompts"], max_new_tokens=12, stop_tokens=())
results["tokens"] = generated.tokens.tolist()

chat = jaxslide.Chat(model, tokenizer, max_new_tokens=6)
reply = chat.send("Hi")
chat.save(f"{out}/chat")
chat = jaxslide.Chat.load(model, tokenizer, f"{out}/chat", max_new_tokens=6)
results["replies"] = [reply, chat.send("On")]

fresh = jaxslide.TrainState.create(model.with_lora(2), optax.adam(1e-2))
batch = jaxslide.Batch(np.array(results["tokens"]), np.ones((2, 12), bool))
state, loss = jaxslide.train_step(fresh, batch)
results["loss"] = float(loss)
jaxslide.save_state(state, f"{out}/state")
jaxslide.save(jaxslide.load_state(fresh, f"{out}/state").model, f"{out}/tuned")
try:
    jaxslide.save(model, f"{out}/tuned")
except jaxslide.CheckpointError:
    results["refused"] = True
Path(out, f"{rank}.json").write_text(json.dumps(results))
