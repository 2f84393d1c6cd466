"""How a benchmark starts its ranks."""

import sys


def torchrun(ranks: int, module: str, *arguments: str) -> list[str]:
    """The command that runs `module` on that many ranks of this machine."""
    launcher = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    return [*launcher, f"--nproc_per_node={ranks}", "-m", module, *arguments]
