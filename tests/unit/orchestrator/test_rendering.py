"""What a harness, a reward and a transcript get of a reply."""

from types import SimpleNamespace

import numpy as np
import pytest
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from prime_rl.configs.renderer import RendererConfig
from prime_rl.configs.shared import ModelConfig
from prime_rl.orchestrator.environments.conversation import Conversation
from prime_rl.orchestrator.environments.rendering import Renderer
from prime_rl.rollouts.turns import Completion


@pytest.fixture(params=[{"name": "qwen3"}, {"tool_parser": "qwen3"}], ids=["qwen3", "default"])
def recorded(request, tmp_path):
    core = Tokenizer(models.BPE({byte: n for n, byte in enumerate(sorted(pre_tokenizers.ByteLevel.alphabet()))}, []))
    core.pre_tokenizer, core.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    core.add_special_tokens(["<|im_start|>", "<|im_end|>", "<|endoftext|>"])
    core.add_tokens([f"<{end}{tag}>" for tag in ("think", "tool_call", "tool_response") for end in ("", "/")])
    PreTrainedTokenizerFast(tokenizer_object=core, eos_token="<|im_end|>", chat_template="x").save_pretrained(tmp_path)
    renderer = Renderer(RendererConfig(**request.param), ModelConfig(name=str(tmp_path)))

    def record(reply):
        ids, conversation = np.array(renderer.tokenizer.encode(reply), np.int32), Conversation()
        completion = Completion(ids, np.zeros(len(ids), np.float32), None, False, 0)
        response, malformed = renderer.response(SimpleNamespace(tools=[]), [0], completion, "policy")
        conversation.add(response.message, malformed)
        return conversation.messages[0]

    return record


@pytest.mark.parametrize("before", ["", "<think>hm</think>"])
@pytest.mark.parametrize("call", ['<tool_call>{"name": tide}</tool_call>', '<tool_call>{"name": "ti', "<tool_call>"])
def test_a_malformed_or_cut_off_call_is_in_the_transcript_as_it_was_written(call, before, recorded):
    assert recorded(before + call)["content"] == call
    assert recorded(f"{before}Wait.{call}")["content"] == f"Wait.\n{call}"


@pytest.mark.parametrize("arguments", ['{"port": "Москва 港"}', r'{"port": "\ud83d"}'])
def test_arguments_stay_as_they_were_written(arguments, recorded):
    message = recorded(f'<tool_call>{{"name": "tide", "arguments": {arguments}}}</tool_call><|im_end|>')
    assert message["tool_calls"][0]["function"] == {"name": "tide", "arguments": arguments}
    assert not message["content"]
