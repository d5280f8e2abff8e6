"""Tiny Gemma 4 checkpoints, and a cache-free NumPy Gemma 4 that shares no code with jaxslide.

Every norm and scalar is random, since at their defaults of 1 most faults of a port do not show.
"""

import numpy as np

from tests.support import tiny
from tests.support.tiny import EOS, GLOBAL, LOCAL, VOCAB, log_softmax

CONFIG = {
    "model_type": "gemma4_text",
    "architectures": ["Gemma4ForCausalLM"],
    "vocab_size": VOCAB,
    "hidden_size": 32,
    "intermediate_size": 64,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "num_global_key_value_heads": None,
    "head_dim": 16,
    "global_head_dim": 32,
    "attention_k_eq_v": False,
    "num_kv_shared_layers": 0,
    "use_double_wide_mlp": False,
    "hidden_size_per_layer_input": 0,
    "vocab_size_per_layer_input": VOCAB,
    "sliding_window": 8,
    "max_position_embeddings": 2048,
    "rope_parameters": {
        LOCAL: {"rope_type": "default", "rope_theta": 1e4},
        GLOBAL: {"rope_type": "proportional", "rope_theta": 1e6, "partial_rotary_factor": 0.25},
    },
    "final_logit_softcapping": 4.0,  # low enough to bend these logits
    "eos_token_id": EOS,
}
# Layer 3 reads the keys of layer 1, and not those of layer 0. Layer 4 reads those of layer 2.
_SMALL = {
    "layer_types": [LOCAL, LOCAL, GLOBAL, LOCAL, GLOBAL],
    "num_kv_shared_layers": 2,
    "hidden_size_per_layer_input": 12,
}
FLAVOURS = {
    "e2b": _SMALL | {"num_key_value_heads": 1, "use_double_wide_mlp": True},
    "e4b": _SMALL,
    "dense": {  # the 12B and the 31B
        "layer_types": [LOCAL, GLOBAL, LOCAL, GLOBAL],
        "attention_k_eq_v": True,
        "num_global_key_value_heads": 1,
    },
    "moe": {  # the 26B-A4B
        "layer_types": [LOCAL, GLOBAL],
        "attention_k_eq_v": True,
        "num_global_key_value_heads": 1,
        "enable_moe_block": True,
        "num_experts": 8,
        "top_k_experts": 3,
        "moe_intermediate_size": 32,
    },
}
# These are not the `weight` of a module.
_BARE = ("router.scale", "router.per_expert_scale", "experts.gate_up_proj", "experts.down_proj")


def _shapes(config):
    hidden, narrow = config["hidden_size"], config["hidden_size_per_layer_input"]
    count = config["num_hidden_layers"]
    shapes = {"embed_tokens": (config["vocab_size"], hidden), "norm": (hidden,)}
    if narrow:
        shapes["embed_tokens_per_layer"] = (config["vocab_size"], count * narrow)
        shapes["per_layer_model_projection"] = (count * narrow, hidden)
        shapes["per_layer_projection_norm"] = (narrow,)
    for i, kind in enumerate(config["layer_types"]):
        shares = i >= count - config["num_kv_shared_layers"]
        has_no_v = kind == GLOBAL and config["attention_k_eq_v"]
        width = config["head_dim" if kind == LOCAL else "global_head_dim"]
        kv_heads = config["num_global_key_value_heads" if has_no_v else "num_key_value_heads"]
        wide = config["intermediate_size"] * (2 if shares and config["use_double_wide_mlp"] else 1)
        layer = {
            "self_attn.q_proj": (config["num_attention_heads"] * width, hidden),
            "self_attn.o_proj": (hidden, config["num_attention_heads"] * width),
            "self_attn.q_norm": (width,),
            "mlp.gate_proj": (wide, hidden),
            "mlp.up_proj": (wide, hidden),
            "mlp.down_proj": (hidden, wide),
        }
        for name in ("input", "post_attention", "pre_feedforward", "post_feedforward"):
            layer[f"{name}_layernorm"] = (hidden,)
        if not shares:
            layer["self_attn.k_proj"] = (kv_heads * width, hidden)
            layer["self_attn.k_norm"] = (width,)
        if not shares and not has_no_v:
            layer["self_attn.v_proj"] = (kv_heads * width, hidden)
        if narrow:
            layer["per_layer_input_gate"] = (narrow, hidden)
            layer["per_layer_projection"] = (hidden, narrow)
            layer["post_per_layer_input_norm"] = (hidden,)
        if config.get("enable_moe_block"):
            experts, inner = config["num_experts"], config["moe_intermediate_size"]
            layer |= {
                "router.proj": (experts, hidden),
                "router.scale": (hidden,),
                "router.per_expert_scale": (experts,),
                "experts.gate_up_proj": (experts, 2 * inner, hidden),
                "experts.down_proj": (experts, hidden, inner),
                "pre_feedforward_layernorm_2": (hidden,),
                "post_feedforward_layernorm_1": (hidden,),
                "post_feedforward_layernorm_2": (hidden,),
            }
        shapes |= {f"layers.{i}.{name}": shape for name, shape in layer.items()}
    return shapes


def stored_name(name):
    """What transformers calls a module's weight, given with or without that word."""
    module = name.removesuffix(".weight")
    return module if module.endswith((*_BARE, "layer_scalar")) else f"{module}.weight"


def _gelu(x):
    return x / 2 * (1 + np.tanh(np.sqrt(2 / np.pi) * (x + 0.044715 * x * x * x)))


def _unit(x):
    return x / np.sqrt((x**2).mean(-1, keepdims=True) + 1e-6)


class Spec(tiny.Spec):
    @classmethod
    def create(cls, flavour="e2b", seed=0, **changes):
        config = CONFIG | FLAVOURS[flavour] | changes
        config["num_hidden_layers"] = len(config["layer_types"])
        config["vocab_size_per_layer_input"] = config["vocab_size"]
        rng = np.random.default_rng(seed)
        weights = {}
        for name, shape in _shapes(config).items():
            if len(shape) > 1:
                values = rng.normal(0, 0.2, shape)
            elif name.endswith("router.scale"):  # or the experts' shares would be nearly equal
                values = rng.uniform(3, 9, shape)
            elif name.endswith(("q_norm", "k_norm")):  # scores are not scaled, and would saturate
                values = rng.uniform(0.3, 0.8, shape)
            else:
                values = rng.uniform(0.5, 1.5, shape)
            weights[stored_name(f"model.{name}")] = values.astype(np.float32)
        for i in range(config["num_hidden_layers"]):
            weights[f"model.layers.{i}.layer_scalar"] = rng.uniform(0.6, 0.95, 1).astype(np.float32)
        # Small embeddings, or a tied model would only repeat its last token.
        weights["model.embed_tokens.weight"] /= 8
        weights["model.norm.weight"] *= 10
        return cls(config, weights)

    def logits(self, ids, stored=lambda x: x):
        """Float64 logits [time, vocab] of one sequence, one head at a time."""
        config, ids = self.config, np.asarray(ids)
        hidden, narrow = config["hidden_size"], config["hidden_size_per_layer_input"]
        time, heads = len(ids), config["num_attention_heads"]
        distance = np.arange(time)[:, None] - np.arange(time)

        def has(name):
            return f"model.{name}.weight" in self.weights

        def weight(name):
            return self.weights[stored_name(f"model.{name}")].astype(np.float64)

        def linear(x, name):
            return x @ weight(name).T

        def norm(x, name):
            return _unit(x) * weight(name)

        def rope(x, kind):
            settings, half = config["rope_parameters"][kind], x.shape[1] // 2
            pairs = x[:, :half] + 1j * x[:, half:]
            for pair in range(int(half * settings.get("partial_rotary_factor", 1))):
                speed = settings["rope_theta"] ** (-pair / half)
                pairs[:, pair] *= np.exp(1j * speed * np.arange(time))
            return np.hstack([pairs.real, pairs.imag])

        def through_experts(x, at):
            """One token at a time."""
            scaled = _unit(x) * weight(at + "router.scale") / np.sqrt(hidden)
            likelihoods = np.exp(log_softmax(linear(scaled, at + "router.proj")))
            gate_up, down = weight(at + "experts.gate_up_proj"), weight(at + "experts.down_proj")
            result = np.zeros_like(x)
            for t, row in enumerate(norm(x, at + "pre_feedforward_layernorm_2")):
                chosen = np.argsort(-likelihoods[t], kind="stable")[: config["top_k_experts"]]
                for expert in chosen:
                    gate, up = np.split(gate_up[expert] @ row, 2)
                    share = likelihoods[t, expert] / likelihoods[t, chosen].sum()
                    share *= weight(at + "router.per_expert_scale")[expert]
                    result[t] += share * down[expert] @ (_gelu(gate) * up)
            return result

        embedded = x = weight("embed_tokens")[ids] * np.sqrt(hidden)
        latest = {}  # for each kind of layer, the keys and values of each head
        for i, kind in enumerate(config["layer_types"]):
            at = f"layers.{i}."
            width = config["head_dim" if kind == LOCAL else "global_head_dim"]
            h = norm(x, at + "input_layernorm")
            if has(at + "self_attn.k_proj"):
                k = linear(h, at + "self_attn.k_proj")
                v = linear(h, at + "self_attn.v_proj") if has(at + "self_attn.v_proj") else k
                k, v = (np.hsplit(each, each.shape[1] // width) for each in (k, v))
                keys = [stored(rope(norm(each, at + "self_attn.k_norm"), kind)) for each in k]
                latest[kind] = keys, [stored(_unit(each)) for each in v]
            keys, values = latest[kind]
            seen = (distance >= 0) & (
                distance < (config["sliding_window"] if kind == LOCAL else time)
            )
            outputs = []
            for head, q in enumerate(np.hsplit(linear(h, at + "self_attn.q_proj"), heads)):
                group = head * len(keys) // heads
                scores = rope(norm(q, at + "self_attn.q_norm"), kind) @ keys[group].T
                outputs.append(np.exp(log_softmax(np.where(seen, scores, -np.inf))) @ values[group])
            h = linear(np.hstack(outputs), at + "self_attn.o_proj")
            x = x + norm(h, at + "post_attention_layernorm")

            h = norm(x, at + "pre_feedforward_layernorm")
            h = _gelu(linear(h, at + "mlp.gate_proj")) * linear(h, at + "mlp.up_proj")
            h = linear(h, at + "mlp.down_proj")
            if has(at + "router.proj"):
                h = norm(h, at + "post_feedforward_layernorm_1")
                h += norm(through_experts(x, at), at + "post_feedforward_layernorm_2")
            x = x + norm(h, at + "post_feedforward_layernorm")

            if narrow:
                own = slice(i * narrow, (i + 1) * narrow)
                looked_up = weight("embed_tokens_per_layer")[ids, own] * np.sqrt(narrow)
                projected = embedded @ weight("per_layer_model_projection")[own].T / np.sqrt(hidden)
                mixed = (looked_up + norm(projected, "per_layer_projection_norm")) / np.sqrt(2)
                h = _gelu(linear(x, at + "per_layer_input_gate")) * mixed
                h = linear(h, at + "per_layer_projection")
                x = x + norm(h, at + "post_per_layer_input_norm")
            x = self.after_layer(i, x * self.weights[f"model.{at}layer_scalar"])

        logits = norm(x, "norm") @ self.weights.get("lm_head.weight", weight("embed_tokens")).T
        cap = config["final_logit_softcapping"]
        return cap * np.tanh(logits / cap) if cap else logits
