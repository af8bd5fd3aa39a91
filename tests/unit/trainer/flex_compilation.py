"""Takes packed attention through torch's compiler on CUDA tensors that hold no memory, and has Triton build the result.

Run it with a compute capability, the numbers of heads and KV heads, and their size: 86 16 8 128. It prints the shared
memory that the forward and the backward kernel need.
"""

import copy
import json
import re
import sys
from functools import partial
from types import SimpleNamespace
from unittest import mock

import numpy as np
import torch
import triton
from torch._dynamo.backends.common import aot_autograd
from torch._dynamo.device_interface import CudaInterface
from torch._functorch.aot_autograd import make_boxed_func
from torch._guards import detect_fake_mode
from torch._inductor.codecache import PyCodeCache
from torch._inductor.debug import DebugContext
from torch._inductor.decomposition import select_decomp_table
from torch._inductor.graph import GraphLowering
from torch._inductor.runtime.triton_heuristics import CachingAutotuner
from torch._inductor.virtualized import V
from torch.nn.attention import flex_attention
from torch.utils._pytree import tree_map
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from prime_rl.trainer.model import attention
from prime_rl.trainer.packing import pack_sequences

SHARED_BYTES = {80: 166912, 86: 101376, 89: 101376, 90: 232448}  # the most that a block may ask for


def pretend_to_have(capability):
    major, minor = divmod(capability, 10)
    limits = {"shared_memory_per_block_optin": SHARED_BYTES[capability], "shared_memory_per_block": 49152}
    limits |= {"multi_processor_count": 108, "regs_per_multiprocessor": 65536, "max_threads_per_multi_processor": 2048}
    properties = SimpleNamespace(
        major=major, minor=minor, name="GPU", gcnArchName="", warp_size=32, total_memory=2**36, **limits
    )
    answers = {"get_device_properties": properties, "get_device_capability": (major, minor), "current_device": 0}
    for name, answer in answers.items():
        for owner in (torch.cuda, CudaInterface, CudaInterface.Worker):
            setattr(owner, name, lambda *_, answer=answer, **__: answer)
    driver = mock.Mock(get_current_target=lambda: GPUTarget("cuda", capability, 32), get_current_device=lambda: 0)
    triton.runtime.driver.set_active(driver)
    for module in ("torch.utils._triton", "torch._inductor.scheduler"):
        mock.patch(f"{module}.has_triton", lambda: True).start()


def lowered_for_cuda(graph, inputs):
    """Autograd refuses CUDA tensors without a driver, so each graph is traced on meta tensors and moved afterwards."""
    graph, cuda = copy.deepcopy(graph), torch.device("cuda", 0)
    values = [node.meta["val"] for node in graph.graph.find_nodes(op="placeholder")]
    mode = detect_fake_mode(values)

    def moved(value):
        if isinstance(value, torch.Tensor):
            with mode:
                return torch.empty_strided(value.shape, value.stride(), dtype=value.dtype, device=cuda)
        return cuda if isinstance(value, torch.device) else value

    for node in (node for module in graph.modules() for node in module.graph.nodes):
        node.kwargs, node.meta["val"] = tree_map(moved, (dict(node.kwargs), node.meta.get("val")))
    with V.set_fake_mode(mode), DebugContext():
        lowering = GraphLowering(graph, example_inputs=(values := list(map(moved, values))), shape_env=mode.shape_env)
        with V.set_graph_handler(lowering), V.set_extern_kernel_nodes([]):
            lowering.run(*values)
            return lowering.codegen()[0].value


def generated_code(heads, kv_heads, head_size):
    """Of the forward and the backward pass."""
    sources = []

    def lower(graph, inputs):
        sources.append(lowered_for_cuda(graph, inputs))
        return make_boxed_func(graph.forward)

    backend = aot_autograd(fw_compiler=lower, bw_compiler=lower, decompositions=select_decomp_table())
    (micro_batch,) = pack_sequences([np.arange(300), np.arange(500) % 350], 1000)
    shapes = [(1, count, len(micro_batch.token_ids), head_size) for count in (heads, kv_heads, kv_heads)]
    states = [torch.empty(shape, dtype=torch.bfloat16, device="meta", requires_grad=True) for shape in shapes]
    attention._kernel.cache_clear()
    with mock.patch("torch.compile", partial(torch.compile, backend=backend)):
        attention._kernel()
    attention.TreeAttention(micro_batch)(*states, 0.1).sum().backward()
    return sources


def shared_bytes(source, capability):
    """Of the attention kernel in a graph's code."""
    (text,) = re.findall(r"async_compile.triton\('triton_tem_\w+', '''(.*?)'''", source, re.DOTALL)
    (kernel,) = (each for each in vars(PyCodeCache.load(text)).values() if isinstance(each, CachingAutotuner))
    meta, (config,) = kernel.triton_meta, kernel.configs
    options = {"num_warps": config.num_warps, "num_stages": config.num_stages}
    code = ASTSource(kernel.fn, meta["signature"], meta["constants"], meta["configs"][0])
    compiled = triton.compile(code, target=GPUTarget("cuda", capability, 32), options=options)
    assert f"sm_{capability}" in compiled.asm["ptx"] and compiled.asm["cubin"]
    return compiled.metadata.shared


if __name__ == "__main__":
    capability, *shape = map(int, sys.argv[1:])
    pretend_to_have(capability)
    flex_attention._validate_device = lambda *_: None
    print(json.dumps([shared_bytes(source, capability) for source in generated_code(*shape)]))
