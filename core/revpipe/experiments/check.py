"""`--exp-mode=check`: what a site offers a run, found without training.

The summary has the `transports` that NCCL chose, the `bytes_per_second` of the link from each rank to the
next, and `loader_samples_per_second`. There are no rows, and NCCL's log goes to the output. On GPUs the check
fails unless the stream's fused kernels run, since every timing would be that of the eager ones.
"""

import os
import re
import tempfile
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import replace
from pathlib import Path

from revpipe.errors import ConfigError
from revpipe.experiments import setup
from revpipe.experiments.run import Run
from revpipe.log import logger
from revpipe.measure.timing import now
from revpipe.plan.links import measure_links
from revpipe.streams import kernels

_MESSAGE_BYTES = 2**24
_BATCHES = 20


@contextmanager
def log_nccl() -> Iterator[None]:
    """NCCL names its transports only in its log, and reads these variables as it starts."""
    with tempfile.NamedTemporaryFile("r", errors="replace", prefix="nccl-") as log:
        os.environ |= {"NCCL_DEBUG": "INFO", "NCCL_DEBUG_FILE": log.name}
        try:
            yield
        finally:  # it also says why NCCL failed
            logger.info("%s", log.read())


def transports(log: str) -> set[str]:
    """Return the transports in NCCL's log, such as P2P/CUMEM or NET/IB/GDRDMA, without their ports."""
    return {re.sub(r"/\d+(\(\d+\))?", "", found) for found in re.findall(r"Channel .* via (\S+)", log)}


class SiteCheck:
    def __init__(self, run: Run) -> None:
        self.run = run

    def __call__(self) -> None:
        run, mesh = self.run, self.run.mesh
        with run.control.together():
            if run.device.type == "cuda" and (cause := kernels.fault("cuda")):
                raise ConfigError(
                    f"on {run.ranks[mesh.rank]['host']}, {cause}; Triton needs a C compiler, Python's "
                    "headers and a TRITON_CACHE_DIR that it can write to"
                )
        if run.open(run.task.describe(run.task.model())) == "finished":
            return
        links = measure_links(mesh, _MESSAGE_BYTES).ring
        log = Path(os.environ["NCCL_DEBUG_FILE"]).read_text(errors="replace") if mesh.nccl else ""
        chosen = sorted(set().union(*run.control.gather(transports(log))))
        with run.control.together():
            rate = self._loader_rate() if mesh.rank == 0 else 0.0
        speeds = [link.bandwidth for link in links]
        findings = [f"the kernels are {run.kernels}", f"the loader makes {rate:.0f} samples/s"]
        findings += [f"NCCL uses {name}" for name in chosen]
        findings += [f"the slowest link carries {min(speeds) / 1e9:.2f} GB/s"] if speeds else []
        summary = {"transports": chosen, "bytes_per_second": speeds, "loader_samples_per_second": rate}
        run.finish(summary, "; ".join(findings))

    def _loader_rate(self) -> float:
        """Workers deliver in waves, so the time runs from the end of the first wave over several more."""
        run = self.run
        batches = replace(setup.batches(run.task), workers=run.settings.workers or 0, device=run.device)
        wave = max(-(-batches.workers // batches.microbatches), 1)
        timed = wave * -(-_BATCHES // wave)
        with closing(batches.training(range(wave + timed))) as shares:  # type: ignore[type-var]
            times = [now(run.device) for _ in shares]
        return timed * batches.batch_size / batches.replicas / (times[-1] - times[wave - 1])
