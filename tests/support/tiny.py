"""Tiny random checkpoints, and a cache-free NumPy Gemma 3 that shares no code with jaxslide."""

import dataclasses
import json
from collections.abc import Callable

import numpy as np
from flax.traverse_util import flatten_dict
from safetensors.numpy import save_file
from tokenizers import Tokenizer, decoders, models, normalizers, processors

LOCAL, GLOBAL = "sliding_attention", "full_attention"
BOS, EOS, START_OF_TURN, END_OF_TURN, NEWLINE = 2, 1, 105, 106, 107
BOI, EOI, SOFT, VOCAB = range(381, 385)
CONFIG = {
    "model_type": "gemma3_text",
    "architectures": ["Gemma3ForCausalLM"],
    "vocab_size": VOCAB,
    "hidden_size": 32,
    "intermediate_size": 48,
    "layer_types": [LOCAL, GLOBAL],
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "query_pre_attn_scalar": 12,
    "sliding_window": 8,
    "max_position_embeddings": 2048,
    "rope_theta": 1e6,
    "rope_local_base_freq": 1e4,
    "rope_scaling": {"rope_type": "linear", "factor": 8.0},
    "eos_token_id": EOS,
}
DEEP = [LOCAL] * 5 + [GLOBAL, LOCAL]  # Gemma's pattern, and a layer that reads the global one


@dataclasses.dataclass
class Spec:
    config: dict
    weights: dict
    after_layer: Callable = lambda layer, x: x  # changes the residual stream [time, hidden]

    @classmethod
    def create(cls, seed=0, **changes):
        config = CONFIG | changes
        config["num_hidden_layers"] = len(config["layer_types"])
        hidden, wide, width = (config[k] for k in ("hidden_size", "intermediate_size", "head_dim"))
        q, kv = width * config["num_attention_heads"], width * config["num_key_value_heads"]
        shapes = {"embed_tokens": (config["vocab_size"], hidden), "norm": (hidden,)}
        layer = {
            **{
                f"self_attn.{n}_proj": (rows, hidden)
                for n, rows in {"q": q, "k": kv, "v": kv}.items()
            },
            "self_attn.o_proj": (hidden, q),
            "self_attn.q_norm": (width,),
            "self_attn.k_norm": (width,),
            "mlp.gate_proj": (wide, hidden),
            "mlp.up_proj": (wide, hidden),
            "mlp.down_proj": (hidden, wide),
        }
        for name in ("input", "post_attention", "pre_feedforward", "post_feedforward"):
            layer[f"{name}_layernorm"] = (hidden,)
        for i in range(config["num_hidden_layers"]):
            shapes |= {f"layers.{i}.{name}": shape for name, shape in layer.items()}
        rng = np.random.default_rng(seed)
        weights = {
            f"model.{name}.weight": rng.normal(0, 0.2, shape).astype(np.float32)
            for name, shape in shapes.items()
        }
        # Small embeddings, or a tied model would only repeat its last token.
        weights["model.embed_tokens.weight"] /= 8
        weights["model.norm.weight"] += 9
        return cls(config, weights)

    def write(self, folder):
        folder.mkdir(parents=True, exist_ok=True)
        (folder / "config.json").write_text(json.dumps(self.config))
        save_file(self.weights, folder / "model.safetensors", metadata={"format": "pt"})
        return folder

    def logits(self, ids, stored=lambda x: x):
        """Float64 logits [time, vocab] of one sequence, one head at a time."""
        config, time = self.config, len(ids)
        heads, width = config["num_attention_heads"], config["head_dim"]
        group = heads // config["num_key_value_heads"]
        distance = np.arange(time)[:, None] - np.arange(time)

        def weight(name):
            return self.weights[f"model.{name}.weight"].astype(np.float64)

        def norm(x, name):
            return x / np.sqrt((x**2).mean(-1, keepdims=True) + 1e-6) * (1 + weight(name))

        def rope(x, is_local):
            base = config["rope_local_base_freq" if is_local else "rope_theta"]
            factor = 1 if is_local else (config["rope_scaling"] or {"factor": 1})["factor"]
            angles = np.outer(np.arange(time) / factor, base ** (-np.arange(0, width, 2) / width))
            turned = (x[:, : width // 2] + 1j * x[:, width // 2 :]) * np.exp(1j * angles)
            return np.hstack([turned.real, turned.imag])

        x = weight("embed_tokens")[np.asarray(ids)] * np.sqrt(config["hidden_size"])
        for i, kind in enumerate(config["layer_types"]):
            at, is_local = f"layers.{i}.", kind == LOCAL
            h = norm(x, at + "input_layernorm")
            q, k, v = (
                (h @ weight(f"{at}self_attn.{n}_proj").T).reshape(time, -1, width) for n in "qkv"
            )
            seen = (distance >= 0) & (distance < (config["sliding_window"] if is_local else time))
            outputs = []
            for head in range(heads):
                queries = rope(norm(q[:, head], at + "self_attn.q_norm"), is_local)
                keys = rope(norm(k[:, head // group], at + "self_attn.k_norm"), is_local)
                keys, values = stored(keys), stored(v[:, head // group])
                scores = queries @ keys.T / np.sqrt(config["query_pre_attn_scalar"])
                outputs.append(np.exp(log_softmax(np.where(seen, scores, -np.inf))) @ values)
            h = np.hstack(outputs) @ weight(at + "self_attn.o_proj").T
            x = x + norm(h, at + "post_attention_layernorm")
            h = norm(x, at + "pre_feedforward_layernorm")
            g = h @ weight(at + "mlp.gate_proj").T
            g = g / 2 * (1 + np.tanh(np.sqrt(2 / np.pi) * (g + 0.044715 * g * g * g)))
            h = (g * (h @ weight(at + "mlp.up_proj").T)) @ weight(at + "mlp.down_proj").T
            x = self.after_layer(i, x + norm(h, at + "post_feedforward_layernorm"))
        return norm(x, "norm") @ self.weights.get("lm_head.weight", weight("embed_tokens")).T

    def greedy(self, ids, count, stop=()):
        new = []
        while len(new) < count and not (new and new[-1] in stop):
            new.append(int(self.logits([*ids, *new])[-1].argmax()))
        return new

    def logprobs(self, prompt, continuation, stored=lambda x: x):
        rows = log_softmax(self.logits([*prompt, *continuation], stored))[len(prompt) - 1 : -1]
        return rows[np.arange(len(continuation)), np.asarray(continuation, int)]


def rounded(x):
    """Each row on a grid of 127 steps, whose step is rounded up to 8 significant bits."""
    fraction, exponent = np.frexp(abs(x).max(axis=-1, keepdims=True).astype(np.float32) / 127)
    step = np.ldexp(np.ceil(fraction * 256) / 256, exponent)
    return np.rint(x / step) * step


def matrices(model):
    """The values of a quantized model's matrices, read by the documented layouts."""
    found, flat = {}, flatten_dict(model.params, sep=".")
    for module in (name.removesuffix(".scale") for name in flat if name.endswith(".scale")):
        if module.endswith("router"):
            continue
        parts = [np.array(flat[f"{module}.{n}"]).astype(float) for n in ("weight", "scale")]
        name = f"model.{module.replace('layers_', 'layers.')}"
        if ".experts." in name:
            found[name] = np.stack(list(map(_values_of_matrix, *parts)))
        else:
            found[f"{name}.weight"] = _values_of_matrix(*parts)
    return found


def _values_of_matrix(integers, scale):
    if integers.ndim == 3:
        integers, scale = np.vstack(integers).T, np.repeat(scale.T, 32, axis=1)
    return (integers * scale.reshape(len(integers), -1)).astype(np.float32)


def log_softmax(x):
    x = x - x.max(-1, keepdims=True)
    return x - np.log(np.exp(x).sum(-1, keepdims=True))


def ids(count, seed=0, vocab=VOCAB):
    return np.random.default_rng(seed).integers(3, vocab, count).tolist()


# Gemma's format: no system turn, trimmed text, and roles that must alternate.
TEMPLATE = r"""
{%- set has_system = messages[0].role == "system" -%}
{{- bos_token -}}
{%- for m in messages[has_system | int:] -%}
  {%- if m.role != loop.cycle("user", "assistant") -%}
    {{- raise_exception("Roles must alternate.") -}}
  {%- endif -%}
  {{- "<start_of_turn>" ~ loop.cycle("user", "model") ~ "\n" -}}
  {{- messages[0].content ~ "\n\n" if has_system and loop.first else "" -}}
  {%- for part in ([{"text": m.content}] if m.content is string else m.content) -%}
    {{- "<start_of_image>" if part.type == "image" else part.text | trim -}}
  {%- endfor -%}
  {{- "<end_of_turn>\n" -}}
{%- endfor -%}
{{- "<start_of_turn>model\n" if add_generation_prompt else "" -}}
""".strip()


def tokenizer(template=TEMPLATE, special=(), ordinary=()):
    """Like Gemma's, with its control ids: characters, a few merges and byte fallback.

    Added tokens, `special` or `ordinary`, take the ids of Greek letters, which the model has.
    """
    from jaxslide.checkpoints.tokenizer import tokenizer_class

    merges = [("t", "h"), ("th", "e"), ("▁", "the"), ("i", "n"), ("e", "r"), ("o", "n")]
    pieces = ["<pad>", "<eos>", "<bos>", "<unk>", "▁", *map(chr, range(33, 127))]
    pieces += [a + b for a, b in merges]
    pieces += ["<start_of_turn>", "<end_of_turn>", "\n", *(f"<0x{b:02X}>" for b in range(256))]
    added = [*special, *ordinary]
    pieces += [
        *added,
        *"αβγδεζηθικλμνξοπρ"[len(added) :],
        "<start_of_image>",
        "<end_of_image>",
        "<image_soft_token>",
    ]
    assert len(pieces) == VOCAB and pieces.index("<end_of_turn>") == END_OF_TURN
    vocab = {piece: i for i, piece in enumerate(pieces)}
    backend = Tokenizer(models.BPE(vocab, merges, unk_token="<unk>", byte_fallback=True))
    backend.normalizer = normalizers.Replace(" ", "▁")
    backend.post_processor = processors.TemplateProcessing("<bos> $A", None, [("<bos>", BOS)])
    backend.decoder = decoders.Sequence(
        [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    )
    tags = [p for p in pieces if len(p) > 4 and not p.startswith("<0x") and p not in ordinary]
    backend.add_special_tokens(tags)
    backend.add_tokens(list(ordinary))
    named = {f"{role}_token": f"<{role}>" for role in ("pad", "eos", "bos", "unk")}
    return tokenizer_class()(tokenizer_object=backend, chat_template=template, **named)


TURNS = [
    {"role": role, "content": content}
    for role, content in zip(
        ["system", "user", "assistant", "user", "assistant"],
        ["Be brief.", "One?", " Yes. ", "Two?", "No\nway."],
        strict=True,
    )
]
