"""Usage: despite_oom.py COMMAND...

It makes a launch's profiling runs afresh. A run that is out of memory has that as its result, but on NCCL it
also ends the launch. The launch is then started again, and --resume skips the runs that have a result.
"""

import json
import subprocess
import sys
from pathlib import Path


def folders(command: list[str]) -> list[str]:
    flags = [word.partition("=")[::2] for word in command]
    variants = (json.loads(value) for name, value in flags if name == "--variant")
    return [value for name, value in flags if name == "--out"] or [variant["out"] for variant in variants]


def main(command: list[str]) -> int:
    summaries = [Path(folder, "summary.json") for folder in folders(command)]
    for file in summaries:
        file.unlink(missing_ok=True)
    before = 0
    while subprocess.call(command):
        statuses = [json.loads(file.read_text())["status"] for file in summaries if file.exists()]
        if statuses.count("out of memory") == before:
            return 1
        if len(statuses) == len(summaries):
            break
        before = statuses.count("out of memory")
    return 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
