"""Train the bundled demo model from scratch: python scripts/train_demo.py [OUT]"""

import random
import string
import sys
from pathlib import Path

import demo_stories
import jax
import numpy as np
import optax
from tokenizers import Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors
from tqdm import trange
from transformers import PreTrainedTokenizerFast

import jaxslide

STEPS, BATCH_SIZE, LENGTH = 2000, 12, 256
CONTROLS = ["<pad>", "<eos>", "<bos>", "<unk>", "<start_of_turn>", "<end_of_turn>"]
CHAT_TEMPLATE = r"""
{{- bos_token -}}
{%- for message in messages -%}
  {%- set speaker = "model" if message.role == "assistant" else message.role -%}
  {%- set parts = [{"text": message.content}] if message.content is string else message.content -%}
  {{- "<start_of_turn>" ~ speaker ~ "\n" -}}
  {{- parts | map(attribute="text") | map("trim") | join ~ "<end_of_turn>\n" -}}
{%- endfor -%}
{{- "<start_of_turn>model\n" if add_generation_prompt else "" -}}
""".strip()


def build_tokenizer() -> PreTrainedTokenizerFast:
    """Whole words for the stories, single letters for names, and bytes for everything else."""
    words = [*demo_stories.words(), "user", "model"]
    pieces = [*CONTROLS, *(f"<0x{byte:02X}>" for byte in range(256)), "\n", "\n\n", "▁", '▁"']
    pieces += [*string.ascii_letters, *".,!?\"'", *(f"▁{word}" for word in words)]
    pieces += [word for word in words if word[0].isupper()] + ["user", "model", "tell", "write"]
    tokenizer = Tokenizer(
        models.Unigram([(piece, -1.0) for piece in pieces], 3, byte_fallback=True)
    )
    tokenizer.normalizer = normalizers.Replace(" ", "▁")
    tokenizer.pre_tokenizer = pre_tokenizers.Split(Regex('▁?[A-Za-z]+|▁"|\n+|.'), "isolated")
    tokenizer.post_processor = processors.TemplateProcessing("<bos> $A", None, [("<bos>", 2)])
    tokenizer.decoder = decoders.Sequence(
        [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    )
    tokenizer.add_special_tokens(CONTROLS)
    named = {f"{role}_token": f"<{role}>" for role in ("pad", "eos", "bos", "unk")}
    return PreTrainedTokenizerFast(tokenizer_object=tokenizer, chat_template=CHAT_TEMPLATE, **named)


def draw_batch(tokenizer: PreTrainedTokenizerFast, rng: random.Random) -> jaxslide.Batch:
    records = [demo_stories.example(rng) for _ in range(BATCH_SIZE)]
    batch = jaxslide.make_batch(tokenizer, records, length=LENGTH)
    # What must be remembered is the hard part and a small one, so most of the rest is left out.
    remembered = [
        *demo_stories.HEROES,
        *demo_stories.CHOICES["treasure"],
        *demo_stories.CHOICES["friend"],
    ]
    is_hard = np.isin(
        batch.tokens, tokenizer.convert_tokens_to_ids([f"▁{word}" for word in remembered])
    )
    remaining = np.cumsum(batch.targets[:, ::-1], axis=1)[:, ::-1]
    kept = np.random.default_rng(rng.getrandbits(32)).random(remaining.shape) < 0.12
    return batch.replace(targets=batch.targets & (kept | is_hard | (remaining <= 14)))


def main(out: Path) -> None:
    tokenizer = build_tokenizer()
    config = jaxslide.Config(
        vocab_size=len(tokenizer),
        hidden_size=96,
        intermediate_size=192,
        layer_types=("sliding_attention", "sliding_attention", "full_attention") * 2,
        num_attention_heads=4,
        num_key_value_heads=2,
        head_dim=24,
        query_pre_attn_scalar=24,
        sliding_window=32,
        max_position_embeddings=4096,
    )
    model = jaxslide.Gemma.random(config, jax.random.key(0), dtype="float32")
    schedule = optax.warmup_cosine_decay_schedule(0, 4e-3, 50, STEPS, 1e-4)
    optimizer = optax.chain(optax.clip_by_global_norm(1.0), optax.contrib.muon(schedule))
    state, rng = jaxslide.TrainState.create(model, optimizer), random.Random(0)
    with trange(STEPS, mininterval=10) as bar:
        for _ in bar:
            batch = draw_batch(tokenizer, rng)
            state, loss = jaxslide.train_step(state, batch, remat=False, donate=True)
            bar.set_postfix(loss=f"{loss:.3f}", refresh=False)

    model = state.model.replace(
        params=optax.tree.cast(state.weights, "bfloat16"),
        stop_tokens=(CONTROLS.index("<eos>"), CONTROLS.index("<end_of_turn>")),
        sampler=jaxslide.Sampler(temperature=0.7, min_p=0.1),
    )
    jaxslide.save(model, out, tokenizer=tokenizer, overwrite=True)

    model = jaxslide.load(out)
    names = [demo_stories.made_up_word(rng).capitalize() for _ in range(100)]
    prompts = [[{"role": "user", "content": f"Tell me a story about {name}."}] for name in names]
    stories = jaxslide.complete(model, tokenizer, prompts, sampler=model.sampler)
    recalled = sum(story.endswith(f' {name}."') for story, name in zip(stories, names, strict=True))
    print(f"{stories[0]}\n\nRecalled {recalled} of {len(names)} new names.")


if __name__ == "__main__":
    main(Path(sys.argv[1] if len(sys.argv) > 1 else Path(jaxslide.__file__).with_name("demo")))
