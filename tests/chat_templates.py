"""Small chat templates, each with the habits of one published model's, on a tokenizer of bytes."""

from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

# Writes each message's role and content, and nothing else.
PLAIN = """
{%- for m in messages %}<|im_start|>{{ m.role }}{{ '\\n' + m.content }}<|im_end|>{{ '\\n' }}{% endfor %}
{%- if add_generation_prompt %}<|im_start|>assistant{{ '\\n' }}{% endif %}"""

# A call takes the place of the content, has an end token of its own, and must be the only one.
LLAMA = """
{%- macro head(role) %}<|head|>{{ role }}<|/head|>{% endmacro %}<|begin|>
{%- if tools %}{{ head('tools') + tools | tojson }}<|eot|>{% endif %}
{%- for m in messages %}
  {%- if 'tool_calls' in m %}
    {%- if m.tool_calls | length != 1 %}{{ raise_exception('One call at a time.') }}{% endif %}
    {%- set f = m.tool_calls[0].function %}
    {{- head('assistant') + {'name': f.name, 'parameters': f.arguments} | tojson }}<|eom|>
  {%- elif m.role == 'tool' %}{{ head('ipython') + m.content | tojson }}<|eot|>
  {%- else %}{{ head(m.role) + m.content | trim }}<|eot|>{% endif %}
{%- endfor %}
{%- if add_generation_prompt %}{{ head('assistant') }}{% endif %}"""

# Channels, reasoning in `thinking`, only the first call, and three end tokens. Text beside a call counts as reasoning.
GPT_OSS = """<|start|>system<|message|>Effort: {{ reasoning_effort | default('medium') }}
{%- for t in tools or [] %} {{ t.function.name + ' ' + t.function.description }}
  {{- t.function.parameters | tojson }}
{%- endfor %}<|end|>
{%- for m in messages %}
  {%- set is_last = loop.last and not add_generation_prompt %}
  {%- if m.role != 'assistant' %}<|start|>{{ m.role }}<|message|>{{ m.content }}<|end|>
  {%- elif '<|channel|>' in m.content %}{{ raise_exception('A message has a channel in its text.') }}
  {%- else %}
    {%- set later = messages[loop.index:] | selectattr('role', 'eq', 'assistant') | rejectattr('tool_calls') | list %}
    {%- set thought = (m.thinking or m.content) if m.tool_calls and not later else m.thinking if is_last else '' %}
    {%- if thought %}<|start|>assistant<|channel|>analysis<|message|>{{ thought }}<|end|>{% endif %}
    {%- if m.tool_calls %}{% set f = m.tool_calls[0].function -%}
      <|start|>assistant to={{ f.name }}<|channel|>commentary<|message|>{{ f.arguments | tojson }}<|call|>
    {%- else -%}
      <|start|>assistant<|channel|>final<|message|>{{ m.content + ('<|return|>' if is_last else '<|end|>') }}
    {%- endif %}
  {%- endif %}
{%- endfor %}
{%- if add_generation_prompt %}<|start|>assistant{% endif %}"""

# The prompt opens the reasoning, and finished answers lose it. It shows no tools. A call takes the place of the
# content, and its arguments must be text.
R1 = """<|begin|>{{ messages | selectattr('role', 'eq', 'system') | map(attribute='content') | join }}
{%- for m in messages %}
  {%- if m.role == 'user' %}<|User|>{{ m.content }}
  {%- elif m.role == 'tool' %}<|Output|>{{ m.content }}
  {%- elif m.role == 'assistant' and m.tool_calls %}<|Assistant|>
    {%- for c in m.tool_calls %}<|Call|>{{ c.function.name + ' ' + c.function.arguments }}{% endfor %}<|eos|>
  {%- elif m.role == 'assistant' %}<|Assistant|>{{ m.content.split('</think>') | last }}<|eos|>{% endif %}
{%- endfor %}
{%- if add_generation_prompt %}<|Assistant|><think>{{ '\\n' }}{% endif %}"""

# The prompt opens the reasoning, or closes it too. Answers keep theirs until the user speaks again.
QWEN = """
{%- if tools %}<|im_start|>tools{{ '\\n' + tools | tojson }}<|im_end|>{% endif %}
{%- for m in messages %}<|im_start|>{{ m.role + '\\n' }}
  {%- if m.role == 'assistant' %}
    {%- set parts = [m.reasoning_content, m.content] if m.reasoning_content else m.content.split('</think>') %}
    {%- if not messages[loop.index:] | selectattr('role', 'eq', 'user') | list %}
      {{- '<think>\\n' + (parts[0] | replace('<think>', '') | trim if parts[1:] else '') + '\\n</think>\\n\\n' }}
    {%- endif %}
    {{- parts | last | trim }}
    {%- for c in m.tool_calls or [] %}<tool_call><function={{ c.function.name }}>
      {%- for key, value in c.function.arguments | items %}<parameter={{ key }}>{{ value }}</parameter>{% endfor -%}
      </function></tool_call>
    {%- endfor %}
  {%- else %}{{ m.content }}{% endif %}<|im_end|>
{%- endfor %}
{%- if add_generation_prompt %}<|im_start|>{{ 'assistant\\n<think>\\n' }}
  {%- if enable_thinking is false %}{{ '\\n</think>\\n\\n' }}{% endif %}
{%- endif %}"""

QWEN_TOKENS = "<|im_end|> <|im_start|> <|endoftext|> <tool_call> </tool_call> <tool_response> </tool_response>"
# Each template, and its special tokens. The first of them is the tokenizer's `eos_token`.
FAMILIES = {
    "plain": (PLAIN, f"{QWEN_TOKENS} <think> </think>"),
    "llama": (LLAMA, "<|eot|> <|eom|> <|begin|> <|head|> <|/head|> <tool_call>"),
    "gpt-oss": (GPT_OSS, "<|return|> <|call|> <|end|> <|start|> <|message|> <|channel|> <tool_call>"),
    "r1": (R1, "<|eos|> <|begin|> <|User|> <|Assistant|> <|Output|> <|Call|>"),
    "qwen": (QWEN, f"{QWEN_TOKENS} <think> </think>"),
}


def save_family(name, folder):
    template, special = FAMILIES[name]
    core = Tokenizer(models.BPE({byte: n for n, byte in enumerate(sorted(pre_tokenizers.ByteLevel.alphabet()))}, []))
    core.pre_tokenizer, core.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    core.add_special_tokens(special.split())
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=core, eos_token=special.split()[0], chat_template=template)
    tokenizer.save_pretrained(folder)
    return str(folder)
