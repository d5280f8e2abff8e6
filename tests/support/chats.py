"""Messages, and chat templates of the kinds that Gemma's derivatives have."""

from jaxslide.text.call_syntax import syntax_for
from jaxslide.text.calls import CallReader
from jaxslide.text.thoughts import ReplyReader, ThoughtState
from jaxslide.text.vocabulary import vocabulary_of
from tests.support import tiny


def U(content, **fields):
    return {"role": "user", "content": content, **fields}


def A(content, **fields):
    return {"role": "assistant", "content": content, **fields}


def S(content):
    return {"role": "system", "content": content}


def R(content, **fields):
    return {"role": "tool", "content": content, **fields}


def text(words, **fields):
    return {"type": "text", "text": words, **fields}


def call(name, **arguments):
    return {"type": "function", "function": {"name": name, "arguments": arguments}}


def tool(name, description="Does it."):
    parameters = {"type": "object", "properties": {"city": {"type": "string"}}}
    function = {"name": name, "description": description, "parameters": parameters}
    return {"type": "function", "function": function}


def turns(body="m.content", start="<start_of_turn>", end="<end_of_turn>\n", before=""):
    """A template that takes any role, and writes `body` for each message."""
    return (
        "{{ bos_token }}" + before + "{% for m in messages %}"
        f"{{{{ {start!r} ~ m.role ~ '\\n' ~ ({body}) ~ {end!r} }}}}"
        "{% endfor %}"
        f"{{{{ {start!r} ~ 'assistant\\n' if add_generation_prompt }}}}"
    )


CHATML_MARKERS = ["<|im_start|>", "<|im_end|>"]
CHATML = turns(start="<|im_start|>", end="<|im_end|>\n")
NO_END_MARKER = turns(start="### ", end="\n\n")
FORGETS_THOUGHTS = turns("m.content.split('</think>')[-1] | trim")
FIRST_SYSTEM_PART = tiny.TEMPLATE.replace(
    "messages[0].content ~",
    "(messages[0].content if messages[0].content is string else messages[0].content[0].text) ~",
)
READS_TAGS = turns(
    "'Into ' ~ {'de': 'German'}[m.content.split('<<<to>>>')[1]].upper() ~ ': '"
    " ~ m.content.split('<<<to>>>')[0] if m.role == 'user' else m.content"
)
READS_PARTS = turns("m.content[0].source_lang_code ~ ': ' ~ m.content[0].text")

FUNCTION_MARKERS = [
    *(
        f"<{edge}_function_{kind}>"
        for kind in ("declaration", "call", "response")
        for edge in ("start", "end")
    ),
    "<escape>",
]
# FunctionGemma's format: a call and its results are inside the model's turn.
FUNCTIONS = r"""
{%- macro show(value) -%}
  {%- if value is string -%} {{ "<escape>" ~ value ~ "<escape>" }}
  {%- elif value is mapping -%}
    {{ "{" }}
    {%- for k, v in value | dictsort %}{{ k }}:{{ show(v) }}{{ "," if not loop.last }}{% endfor -%}
    {{ "}" }}
  {%- elif value is sequence -%}
    [{% for v in value %}{{ show(v) }}{{ "," if not loop.last }}{% endfor %}]
  {%- else -%} {{ value | tojson }}
  {%- endif -%}
{%- endmacro -%}
{%- set leads = messages[0].role in ("system", "developer") -%}
{{- bos_token -}}
{%- if leads or tools -%}
  {{- "<start_of_turn>developer\n" ~ (messages[0].content if leads else "") -}}
  {%- for t in tools or [] -%}
    {{- "<start_function_declaration>declaration:" ~ t.function.name ~ show(t.function) -}}
    {{- "<end_function_declaration>" -}}
  {%- endfor -%}
  {{- "<end_of_turn>\n" -}}
{%- endif -%}
{%- for m in messages[leads | int:] -%}
  {%- if m.role == "tool" -%}
    {{- raise_exception("A result needs a name.") if not m.name -}}
    {{- "<start_function_response>response:" ~ m.name -}}
    {{- show(m.content if m.content is mapping else {"value": m.content}) -}}
    {{- "<end_function_response>" -}}
  {%- else -%}
    {%- if loop.first or loop.previtem.role != "tool" -%}
      {{- "<start_of_turn>" ~ ("model" if m.role == "assistant" else m.role) ~ "\n" -}}
    {%- endif -%}
    {{- m.content | trim if m.content -}}
    {%- for c in m.tool_calls -%}
      {{- "<start_function_call>call:" ~ c.function.name ~ show(c.function.arguments) -}}
      {{- "<end_function_call>" -}}
    {%- endfor -%}
    {{- "<end_of_turn>\n" if not m.tool_calls else "<start_function_response>" if loop.last -}}
  {%- endif -%}
{%- endfor -%}
{{- "<start_of_turn>model\n" if add_generation_prompt and messages[-1].role != "tool" -}}
""".strip()

HERMES_MARKERS = ["<tool_call>", "</tool_call>"]
# As third parties give Gemma 3 tools: a call is JSON between tags, or else Python.
HERMES = turns(
    "m.content or ''", before="{{ '<start_of_turn>system\\n' ~ tools | tojson if tools }}"
).replace(
    "~ (m.content or '') ~",
    "~ (m.content or '') }}{% for c in m.tool_calls %}{{ '\\n' if not loop.first }}"
    "{{ '<tool_call>\\n' ~ c.function | tojson ~ '\\n</tool_call>' }}{% endfor %}{{",
)
PYTHONIC = HERMES.replace(
    "c.function | tojson", "c.function.name ~ '(**' ~ c.function.arguments ~ ')'"
)

KINDS_OF_MARKER = ["special", "ordinary", "text"]


def with_markers(template, markers, kind):
    return tiny.tokenizer(template, **({} if kind == "text" else {kind: markers}))


def read_calls(tokenizer, ids, names=()):
    """The text outside the calls of a reply with these ids, and the calls."""
    vocabulary = vocabulary_of(tokenizer)
    calls = CallReader(syntax_for(vocabulary, names))
    reader = ReplyReader(vocabulary, ThoughtState(), (), (), 0, calls)
    reader.add(ids, final=True)
    return calls.take_other_text(reader.answer), calls.calls


def controls(tokenizer, ids):
    """The added tokens among `ids`."""
    added = tokenizer.added_tokens_decoder
    return [added[token].content for token in ids if token in added]


def theirs(tokenizer, messages, **arguments):
    """The prompt by transformers."""
    is_continued = messages[-1]["role"] == "assistant"
    ending = "continue_final_message" if is_continued else "add_generation_prompt"
    return tokenizer.apply_chat_template(messages, tokenize=False, **{ending: True}, **arguments)
