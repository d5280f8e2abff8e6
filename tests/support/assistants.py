"""Tiny drafters for the tiny Gemma 4s, a NumPy drafter, and a way to see the loop's guesses."""

import dataclasses
import json
from typing import NamedTuple

import jax
import numpy as np
from safetensors.numpy import save_file

from jaxslide.decoding.drafts import AssistantDraft
from tests.support import gemma4
from tests.support.tiny import GLOBAL, LOCAL, log_softmax

ORDERING = "masked_embedding.token_ordering"


def _unit(x):
    return x / np.sqrt((x**2).mean(-1, keepdims=True) + 1e-6)


def read_by(target, ids, stored=lambda x: x):
    """The reference's final hidden state after `ids`, and its last keys and values of each type."""
    made, keys, streams = [], {}, []

    def keep(x):
        made.append(stored(x))
        return made[-1]

    def after_layer(index, x):
        if made:  # the keys of each head, and then the values of each
            keys[target.config["layer_types"][index]] = np.split(np.array(made), 2)
            made.clear()
        streams.append(target.after_layer(index, x))
        return streams[-1]

    gemma4.Spec(target.config, target.weights, after_layer).logits(ids, keep)
    return _unit(streams[-1][-1]) * target.weights["model.norm.weight"], keys


@dataclasses.dataclass
class AssistantSpec:
    """A drafter's config.json and tensors. As in Google's, only the E sizes' have clusters."""

    config: dict
    weights: dict

    @classmethod
    def create(cls, target, **changes):
        backbone, vocab = target.config["hidden_size"], target.config["vocab_size"]
        kinds = {"layer_types": [LOCAL, LOCAL, GLOBAL], "num_hidden_layers": 3}
        text = gemma4.CONFIG | kinds | {"hidden_size": 24, "num_attention_heads": 2}
        text |= {"num_kv_shared_layers": 3, "vocab_size_per_layer_input": 0}
        text |= {"final_logit_softcapping": None, "architectures": None}
        for name in ("num_key_value_heads", "num_global_key_value_heads", "attention_k_eq_v"):
            text[name] = target.config[name]
        config = {
            "model_type": "gemma4_assistant",
            "text_config": text,
            "backbone_hidden_size": backbone,
            "use_ordered_embeddings": bool(target.config["num_kv_shared_layers"]),
            "num_centroids": 16,
            "centroid_intermediate_top_k": 12,
        } | changes

        shapes = {
            "pre_projection": (24, 2 * backbone),
            "post_projection": (backbone, 24),
            "model.embed_tokens": (vocab, 24),
            "model.norm": (24,),
        }
        for i, kind in enumerate(text["layer_types"]):
            width = text["head_dim" if kind == LOCAL else "global_head_dim"]
            layer = {
                "self_attn.q_proj": (2 * width, 24),
                "self_attn.o_proj": (24, 2 * width),
                "self_attn.q_norm": (width,),
                "mlp.gate_proj": (64, 24),
                "mlp.up_proj": (64, 24),
                "mlp.down_proj": (24, 64),
            }
            for name in ("input", "post_attention", "pre_feedforward", "post_feedforward"):
                layer[f"{name}_layernorm"] = (24,)
            shapes |= {f"model.layers.{i}.{name}": shape for name, shape in layer.items()}
        rng, weights = np.random.default_rng(1), {}
        if config["use_ordered_embeddings"]:
            shapes["masked_embedding.centroids"] = (config["num_centroids"], 24)
            weights[ORDERING] = rng.permutation(vocab)
        for name, shape in shapes.items():
            values = rng.normal(0, 0.2, shape) if len(shape) == 2 else rng.uniform(0.4, 0.9, shape)
            weights[f"{name}.weight"] = values.astype(np.float32)
        weights["pre_projection.weight"][:, backbone:] /= 10  # the model's states are large
        weights["post_projection.weight"] *= 10
        for i in range(3):
            weights[f"model.layers.{i}.layer_scalar"] = rng.uniform(0.6, 0.95, 1).astype(np.float32)
        return cls(config, weights)

    def write(self, folder):
        folder.mkdir(parents=True, exist_ok=True)
        (folder / "config.json").write_text(json.dumps(self.config))
        save_file(self.weights, folder / "model.safetensors", metadata={"format": "pt"})
        return folder

    def logits(self, target, ids, guesses=(), stored=lambda x: x, window=None):
        """Float64 logits of what follows `ids` and `guesses`. The last of `ids` is not yet read.

        An id outside the chosen clusters has minus infinity.
        """
        hidden, keys = read_by(target, ids[:-1], stored)
        window = window or target.config["sliding_window"]
        keys[LOCAL] = [part[:, -window:] for part in keys[LOCAL]]
        table = target.weights["model.embed_tokens.weight"].astype(np.float64)
        for token in [ids[-1], *guesses]:
            embedded = table[token] * np.sqrt(table.shape[1])
            logits, hidden = self.step(np.concatenate([embedded, hidden]), keys, len(ids) - 1)
        return logits

    def step(self, joined, keys, position):
        text = self.config["text_config"]

        def linear(x, name):
            return self.weights[f"{name}.weight"] @ x

        def norm(x, name):
            return _unit(x) * self.weights[f"{name}.weight"]

        def rope(x, kind):
            settings, half = text["rope_parameters"][kind], len(x) // 2
            speeds = settings["rope_theta"] ** (-np.arange(half) / half)
            speeds[int(half * settings.get("partial_rotary_factor", 1)) :] = 0
            pairs = (x[:half] + 1j * x[half:]) * np.exp(1j * speeds * position)
            return np.concatenate([pairs.real, pairs.imag])

        x = linear(joined, "pre_projection")
        for i, kind in enumerate(text["layer_types"]):
            at = f"model.layers.{i}."
            k, v = keys[kind]
            queries = linear(norm(x, at + "input_layernorm"), at + "self_attn.q_proj")
            outputs = []
            for head, q in enumerate(np.split(queries, text["num_attention_heads"])):
                group = head * len(k) // text["num_attention_heads"]
                scores = k[group] @ rope(norm(q, at + "self_attn.q_norm"), kind)
                outputs.append(np.exp(log_softmax(scores)) @ v[group])
            h = linear(np.concatenate(outputs), at + "self_attn.o_proj")
            x = x + norm(h, at + "post_attention_layernorm")
            h = norm(x, at + "pre_feedforward_layernorm")
            g = linear(h, at + "mlp.gate_proj")
            g = g / 2 * (1 + np.tanh(np.sqrt(2 / np.pi) * (g + 0.044715 * g**3)))
            h = linear(g * linear(h, at + "mlp.up_proj"), at + "mlp.down_proj")
            x = (x + norm(h, at + "post_feedforward_layernorm")) * self.weights[at + "layer_scalar"]

        x = norm(x, "model.norm")
        logits = linear(x, "lm_head" if "lm_head.weight" in self.weights else "model.embed_tokens")
        if self.config["use_ordered_embeddings"]:
            ranked = np.argsort(-linear(x, "masked_embedding.centroids"))
            clusters = self.weights[ORDERING].reshape(len(ranked), -1)
            logits[clusters[ranked[self.config["centroid_intermediate_top_k"] :]]] = -np.inf
        return logits, linear(x, "post_projection")


class Seen(NamedTuple):
    """One guess: the ids up to the pending token, the step's earlier guesses, and its logits."""

    ids: list
    guesses: list
    logits: np.ndarray


_seen = []


class Watched(AssistantDraft):
    """Records the logits behind each guess, from inside the compiled loop."""

    @classmethod
    def of(cls, draft):
        _seen.clear()
        return cls(draft.assistant, draft.num_tokens, min_confidence=0.0)

    @staticmethod
    def seen():
        """The guesses since the last call."""
        jax.effects_barrier()
        found = _seen.copy()
        _seen.clear()
        return found

    def guess(self, state, model, cache, room, choose):
        def record(logits, ids, positions, history, pending, is_wanted):
            for row in np.flatnonzero(is_wanted):
                by_id = np.full(model.config.vocab_size, -np.inf)
                by_id[slice(None) if ids is None else np.asarray(ids)[row, 0]] = logits[row, 0]
                text, known = history[row].tolist(), int(pending[row]) + 1
                _seen.append(Seen(text[:known], text[known : int(positions[row, 0])], by_id))

        def watched(logits, positions, history, ids=None):
            is_wanted = state.is_known & (positions[:, 0] <= cache.lengths + room)
            arrays = (logits, ids, positions, history, cache.lengths, is_wanted)
            jax.debug.callback(lambda *each: record(*jax.tree.map(np.asarray, each)), *arrays)
            return choose(logits, positions, history, ids)

        return super().guess(state, model, cache, room, watched)
