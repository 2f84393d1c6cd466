"""One rank of the check. It answers the cases in a folder, and writes each result there."""

import faulthandler
import os
import signal
import sys
import traceback
from dataclasses import asdict
from importlib import import_module
from pathlib import Path

from revpipe.files import read_json, write_json
from revpipe.gpu_check.cases import FAILED, FULL, SHRUNK, Case, Result


def main(folder: Path) -> None:
    faulthandler.enable()
    faulthandler.register(signal.SIGUSR1)
    os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")  # for deterministic kernels
    given, number = read_json(folder / "cases.json"), 0
    try:
        import torch

        from revpipe.distributed.launch import init_distributed
        from revpipe.distributed.mesh import Mesh
        from revpipe.measure.memory import release_cache

        mesh = Mesh(1, init_distributed("cuda"), timeout=600.0)
        for number, case in enumerate(Case(**own) for own in given["cases"]):
            torch.use_deterministic_algorithms(False)
            answer = getattr(import_module(f"revpipe.gpu_check.{case.question}"), case.function)
            result = answer(mesh, SHRUNK if given["shrunk"] else FULL, *case.arguments)
            release_cache(mesh.device)
            mesh.gather(None)
            if mesh.rank == 0:
                write_json(folder / f"{number}.json", asdict(result))
        mesh.gather(None)  # no rank ends before the last result is written
    except Exception as error:
        if not (file := folder / f"{number}.json").exists():  # the first to fail knows the cause
            finding = " ".join(f"{type(error).__name__}: {error}".split())[:300]
            write_json(file, asdict(Result(FAILED, finding, detail=traceback.format_exc())))
    os._exit(0)  # tearing down process groups could wait for a rank that is gone


if __name__ == "__main__":
    main(Path(sys.argv[1]))
