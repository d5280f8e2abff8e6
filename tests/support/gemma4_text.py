"""Gemma 4's text format: a tokenizer that fits the tiny model, and the real one where it is."""

import functools
import json
import shutil
import tempfile
from pathlib import Path

import pytest

import jaxslide
from tests.support import tiny

CONFIGS = Path(__file__).parents[3] / "shared" / "gemma4" / "configs"
REAL_TEMPLATES = {
    "E2B": "gemma-4-E2B-it/chat_template.jinja",
    "31B": "gemma-4-31B-it/chat_template.jinja",
    "older 31B": "gemma-4-31B-it/chat_template.older.jinja",
}
CURRENT_TEMPLATES = ["plain", "empty thought", "E2B", "31B"]

_RENAMED = {
    "<start_of_turn>": "<|turn>",
    "<end_of_turn>": "<turn|>",
    "<start_of_image>": "<|image>",
    "<end_of_image>": "<image|>",
    "<image_soft_token>": "<|image|>",
}
_ADDED = [
    "<|tool>",
    "<tool|>",
    "<|tool_call>",
    "<tool_call|>",
    "<|tool_response>",
    "<tool_response|>",
    '<|"|>',
    "<|think|>",
    "<|channel>",
    "<channel|>",
    "<|audio>",
    "<audio|>",
    "<|audio|>",
    "<|video|>",
    "<mask>",
]
MARKERS = ["<pad>", "<eos>", "<bos>", "<unk>", *_RENAMED.values(), *_ADDED]

# One turn of the model's holds its thoughts, its calls and their results. Like Google's, this
# template takes a result that is an object for a list of parts, and names a result by the last
# call whose id equals its own, which two missing ids do. `tool_responses` has neither fault.
TEMPLATE = r"""
{%- macro fields(object) -%}
  {{ "{" }}
  {%- for k, v in object | dictsort %}{{ k }}:{{ show(v) }}{{ "," if not loop.last }}{% endfor -%}
  {{ "}" }}
{%- endmacro -%}
{%- macro show(value) -%}
  {%- if value is string -%} {{ '<|"|>' ~ value ~ '<|"|>' }}
  {%- elif value is mapping -%} {{ fields(value) }}
  {%- elif value is sequence -%}
    [{% for v in value %}{{ show(v) }}{{ "," if not loop.last }}{% endfor %}]
  {%- else -%} {{ value | tojson }}
  {%- endif -%}
{%- endmacro -%}
{%- macro without_thoughts(text) -%}
  {%- for piece in text.split("<channel|>") %}{{ piece.split("<|channel>")[0] }}{% endfor -%}
{%- endmacro -%}
{%- macro body(m) -%}
  {%- for part in ([{"text": m.content}] if m.content is string else m.content or []) -%}
    {%- if part.type == "image" -%} <|image|>
    {%- elif m.role == "assistant" -%} {{ without_thoughts(part.text) | trim }}
    {%- else -%} {{ part.text | trim }}
    {%- endif -%}
  {%- endfor -%}
{%- endmacro -%}
{%- macro result(m, calls) -%}
  {%- set own = namespace(name=m.name or "unknown", text="") -%}
  {%- for c in calls if c.get("id") == m.get("tool_call_id") -%}
    {%- set own.name = c.function.name -%}
  {%- endfor -%}
  {%- for part in ([{"text": m.content}] if m.content is string else m.content) -%}
    {%- set own.text = own.text ~ part.get("text", "") -%}
  {%- endfor -%}
  <|tool_response>response:{{ own.name }}{{ fields({"value": own.text}) }}<tool_response|>
{%- endmacro -%}

{%- set leads = messages[0].role in ("system", "developer") -%}
{{- bos_token -}}
{%- if leads or tools or enable_thinking -%}
  {{- "<|turn>system\n" ~ ("<|think|>\n" if enable_thinking else "") -}}
  {{- body(messages[0]) if leads -}}
  {%- for t in tools or [] -%}
    <|tool>declaration:{{ t.function.name }}{{ fields(t.function) }}<tool|>
  {%- endfor -%}
  {{- "<turn|>\n" -}}
{%- endif -%}
{%- set state = namespace(in_turn=false) -%}
{%- for m in messages[leads | int:] -%}
  {%- set later = messages[loop.index + leads | int:] -%}
  {%- set roles = later | map(attribute="role") | list -%}
  {%- set speakers = roles | reject("eq", "tool") | list -%}
  {%- if m.role != "tool" -%}
    {%- if not state.in_turn -%}
      {{- "<|turn>" ~ ("model" if m.role == "assistant" else m.role) ~ "\n" -}}
    {%- endif -%}
    {%- set thought = m.reasoning or m.reasoning_content -%}
    {%- if thought and ("user" not in roles or (preserve_thinking and m.tool_calls)) -%}
      {{- "<|channel>thought\n" ~ thought ~ "\n<channel|>" -}}
    {%- endif -%}
    {%- for c in m.tool_calls -%}
      <|tool_call>call:{{ c.function.name }}{{ fields(c.function.arguments) }}<tool_call|>
    {%- endfor -%}
    {%- set results = later[:roles.index(speakers[0])] if speakers else later -%}
    {%- for r in m.tool_responses -%}
      {%- set object = r.response if r.response is mapping else {"value": r.response} -%}
      <|tool_response>response:{{ r.name }}{{ fields(object) }}<tool_response|>
    {%- else -%}
      {%- for r in results if m.tool_calls %}{{ result(r, m.tool_calls) }}{% endfor -%}
    {%- endfor -%}
    {{- body(m) -}}
    {%- set goes_on = m.role == "assistant" and speakers[:1] == ["assistant"] -%}
    {%- set state.in_turn = goes_on or (m.tool_calls and not speakers) -%}
    {%- if m.tool_calls and not results -%} <|tool_response>
    {%- elif not state.in_turn or (body(m) and not goes_on) -%} {{ "<turn|>\n" }}
    {%- endif -%}
  {%- endif -%}
{%- endfor -%}
{%- if add_generation_prompt and not state.in_turn -%} {{ "<|turn>model\n" }}
{%- elif add_generation_prompt and enable_thinking -%} {{ "<|channel>thought\n" }}
{%- endif -%}
""".strip()
# As for the 12B and the 31B: with thinking off, a prompt ends in an empty thought.
EMPTY_THOUGHT = (
    TEMPLATE
    + r"""
{{- "<|channel>thought\n<channel|>"
    if add_generation_prompt and not state.in_turn and not enable_thinking -}}"""
)


def tokenizer(template=TEMPLATE):
    """The tiny tokenizer with Gemma 4's 24 markers. Like the real one, it adds no BOS."""
    gemma3 = tiny.tokenizer(special=_ADDED)
    description = gemma3.backend_tokenizer.to_str()
    for old, new in _RENAMED.items():
        description = description.replace(old, new)
    description = json.dumps(json.loads(description) | {"post_processor": None})
    return type(gemma3)(
        tokenizer_object=gemma3.backend_tokenizer.from_str(description),
        chat_template=template,
        **gemma3.special_tokens_map,
    )


def ids_of(tokenizer, *texts):
    """Each text is encoded alone, so a marker that is split between two is only spelled out."""
    return [token for text in texts for token in tokenizer.encode(text, add_special_tokens=False)]


def template_named(name):
    """One of `CURRENT_TEMPLATES` or `REAL_TEMPLATES`. Without a real one, the test is skipped."""
    if name not in REAL_TEMPLATES:
        return {"plain": TEMPLATE, "empty thought": EMPTY_THOUGHT}[name]
    if not CONFIGS.exists():
        pytest.skip("Gemma 4's vocabulary and templates are not here.")
    return (CONFIGS / REAL_TEMPLATES[name]).read_text()


def real_tokenizer(template="31B"):
    """The real vocabulary with one of `REAL_TEMPLATES`. The test is skipped without them.

    Loading takes seconds, so every call returns the same object, with its template replaced.
    """
    source = template_named(template)
    loaded = _load_real_tokenizer()
    loaded.chat_template = source
    return loaded


@functools.cache
def _load_real_tokenizer():
    with tempfile.TemporaryDirectory() as folder:
        shutil.copy(CONFIGS / "tokenizer/tokenizer.json", folder)
        shutil.copy(CONFIGS / "gemma-4-12B-it/tokenizer_config.json", folder)
        return jaxslide.load_tokenizer(folder)
