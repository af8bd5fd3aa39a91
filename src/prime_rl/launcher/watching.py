"""Running the processes of a run to their end, with the monitor that follows their steps."""

import time
from collections.abc import Callable, Sequence
from dataclasses import replace

from prime_rl.configs.commands import CommandConfig, RLConfig, SFTConfig
from prime_rl.configs.secrets import scrub
from prime_rl.launcher.children import POLL_S, Process, supervising
from prime_rl.monitors.evals import EvalsMonitor
from prime_rl.monitors.monitor import Monitor
from prime_rl.run.folder import RunFolder
from prime_rl.run.reports import Part
from prime_rl.run.run import RunInfo


def run_to_its_end(process: Process, folder: RunFolder, wait_timeout_s: float) -> None:
    with supervising(folder, wait_timeout_s) as children:
        children.start(process)
        while not children.done:
            children.check(step=0)
            time.sleep(POLL_S)


def watch(
    config: RLConfig | SFTConfig,
    folder: RunFolder,
    info: RunInfo,
    processes: Sequence[Process],
    *,
    phase: str,
    parts: Callable[[int], list[Part]],
    start_step: int = 0,
) -> None:
    """`phase` is shown until the first step, and `parts(N)` names the reports that step N will have."""
    monitor = Monitor(
        config.monitors,
        folder,
        run_id=info.prime_rl_run_id,
        settings=config.as_data(),
        max_steps=config.max_steps,
        start_step=start_step,
        parts=parts,
        arm=info.arm,
    )
    follow(config, folder, processes, monitor, phase=phase, start_step=start_step)


def follow(
    config: CommandConfig,
    folder: RunFolder,
    processes: Sequence[Process],
    monitor: Monitor | EvalsMonitor,
    *,
    phase: str,
    start_step: int = 0,
) -> None:
    restarts, notices_said = config.deployment.max_server_restarts, 0
    with monitor, supervising(folder, config.wait_timeout_s, restarts, monitor.say) as children:
        for process in processes:
            children.start(replace(process, env={**process.env, **config.env_vars_of(process.part)}))
        monitor.phase(phase)
        while not children.done:
            notices = folder.notices.read_text().split("\n")[:-1] if folder.notices.exists() else []
            for notice in notices[notices_said:]:
                monitor.say(scrub(notice))
            step, notices_said = monitor.poll(), len(notices)
            for news in children.check(step, servers_have_worked=step > start_step):
                monitor.say(news)
            time.sleep(POLL_S)
