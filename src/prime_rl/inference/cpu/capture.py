"""Capturing routes on the CPU. vLLM's CPU runner lacks these calls, which its GPU runner makes at the same points."""

from typing import Any

from vllm.distributed.aux_output_connector.worker import get_aux_output_connector
from vllm.v1.worker.cpu.standalone_model_runner import StandaloneCPUModelRunner


class CapturingRunner(StandaloneCPUModelRunner):
    """It needs the `routed_experts` patch."""

    def load_model(self, *args: Any, **kwargs: Any) -> None:
        super().load_model(*args, **kwargs)
        self.connector = get_aux_output_connector(self.model, self.vllm_config)

    def execute_model(self, scheduler_output: Any, *args: Any, **kwargs: Any) -> Any:
        self.connector.begin_step(scheduler_output.aux_output_connector_metadata)
        return super().execute_model(scheduler_output, *args, **kwargs)

    def sample_tokens(self, grammar_output: Any) -> Any:
        step = self.execute_model_state
        output = super().sample_tokens(grammar_output)
        if step is not None and (pending := self.connector.prepare_output(step.input_batch)):
            pending.routed_experts = pending.routed_experts_gpu.numpy()  # there is no device to copy from
            output.aux_output_connector_output = pending.process_output()
        return output
