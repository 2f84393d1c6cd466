"""The command line, with a fault on one rank: faulty_rank.py KIND RANK SITE CALL MARKER [flags]."""

import itertools
import os
import resource
import signal
import sys
from pathlib import Path

from revpipe.cli.main import main
from revpipe.distributed.control import ControlPlane
from revpipe.layers.coupling import Coupling

kind, rank, site, call, marker, *arguments = sys.argv[1:]


def strike():
    Path(marker).touch()
    if kind == "raise":
        raise ZeroDivisionError("a bug")
    if kind == "full":  # from now on a write fails part of the way through, as on a full disk
        resource.setrlimit(resource.RLIMIT_FSIZE, (700, 700))
    else:
        os.kill(os.getpid(), {"stop": signal.SIGSTOP, "term": signal.SIGTERM}.get(kind, signal.SIGKILL))


def sabotaged(function, calls):
    def wrapper(*args, **kwargs):
        if next(calls) == int(call):
            strike()
        return function(*args, **kwargs)

    return wrapper


if os.environ["RANK"] == rank:
    owner, name = {
        "layer": (Coupling, "compute"),
        "fsync": (os, "fsync"),
        "gather": (ControlPlane, "gather"),
    }[site]
    setattr(owner, name, sabotaged(getattr(owner, name), itertools.count(1)))
main(arguments)
