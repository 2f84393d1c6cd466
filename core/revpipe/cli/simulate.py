"""`revpipe simulate`: a schedule's step time, idle share and memory, from given costs."""

import gc
import json
from collections.abc import Callable
from pathlib import Path

from tqdm import tqdm

from revpipe.choices import choose
from revpipe.cli.main import COMMANDS
from revpipe.cli.parser import Parser
from revpipe.errors import ConfigError
from revpipe.experiments.values import real, size, whole
from revpipe.files import write_atomically
from revpipe.policies.estimates import uniform_costs
from revpipe.schedule.generators import SCHEDULES
from revpipe.schedule.simulator import peak_memory, timeline
from revpipe.schedule.table import is_file, read_csv, resolve, to_csv
from revpipe.schedule.transfers import Link


def main(arguments: list[str]) -> None:
    parser = Parser(
        "revpipe simulate",
        f"{COMMANDS['simulate']}. Times are one rank's for one microbatch, in any one unit.",
    )
    for flag, default, text in (
        ("schedule", "1f1b", f"{', '.join(SCHEDULES)} or a CSV file"),
        ("activations", "store", "store; checkpoint and reverse add a forward to each backward"),
        ("ranks", None, "default: 4, or the CSV file's"),
        ("num-microbatches", None, "default: 16, or the CSV file's"),
        ("chunks-per-rank", None, "default: 2 if interleaved or looped-bfs"),
        ("forward", "1", "time of the forward pass"),
        ("backward-input", "1", "time of the input gradient"),
        ("backward-weight", "1", "time of the weight gradient"),
        ("latency", "0", "time that any message takes"),
        ("bandwidth", None, "bytes a unit of time, such as 25GB; a rank's transfers then take turns"),
        (
            "stream-bytes",
            None,
            "size of one microbatch's hidden state; reversal sends two forward, four back",
        ),
        ("block-bytes", None, "what a block stores for one microbatch (default: 16 × stream-bytes)"),
        ("blocks", "1", "blocks a rank"),
        ("write-csv", None, "also write the schedule to this file"),
    ):
        parser.add_argument(
            f"--{flag}", default=default, metavar="X", help=text + f" (default: {default})" * bool(default)
        )
    parser.add_argument("--json", action="store_true", help="print one JSON object")
    given = parser.parse(arguments)

    def read(parse: Callable[[str, str], float], flag: str, default: float = 0) -> float:
        value = getattr(given, flag.replace("-", "_"))
        return default if value is None else parse(flag, value)

    gc.disable()  # millions of passes, none of them garbage
    name, ranks, microbatches = given.schedule, 4, 16
    if is_file(name):
        table = read_csv(name)
        ranks, microbatches = table.ranks, table.microbatches
    else:
        name = choose("schedule", name, SCHEDULES)
    activations = choose("activations", given.activations, ("store", "checkpoint", "reverse"))
    times = [read(real, flag) for flag in ("forward", "backward-input", "backward-weight")]
    if not any(times):
        raise ConfigError("forward, backward-input and backward-weight cannot all be 0")
    stream = int(read(size, "stream-bytes"))
    blocks, block = read(real, "blocks"), int(read(size, "block-bytes", 16 * stream))
    link = Link(read(real, "latency"), read(size, "bandwidth", float("inf")), serial=bool(given.bandwidth))
    counts = (
        ("ranks", ranks),
        ("num-microbatches", microbatches),
        ("chunks-per-rank", 1 if is_file(name) else SCHEDULES[name].usual_chunks),
    )
    ranks, microbatches, chunks = (int(read(whole, *flag)) for flag in counts)
    # Each pass is gone through three times: to lay it out, to time it, and for its memory.
    passes = ranks * microbatches * (2 if name == "zb-v" else chunks) * (3 if name.startswith("zb") else 2)
    with tqdm(
        desc="simulating", total=passes * (2 + bool(block)), unit_scale=True, delay=3, leave=False
    ) as bar:
        schedule = resolve(name, ranks, microbatches, chunks, bar.update)
        costs = uniform_costs(schedule, activations, times[0], times[1], times[2], blocks, block, stream)
        result = timeline(schedule, costs, link, bar.update)
        peaks = peak_memory(schedule, costs, bar.update) if block else None
    if given.write_csv:
        write_atomically(Path(given.write_csv).expanduser(), to_csv(schedule))
    if given.json:
        shape = {
            "schedule": name,
            "activations": activations,
            "ranks": schedule.ranks,
            "microbatches": schedule.microbatches,
        }
        figures = {
            "step_time": result.step_time,
            "bubble_rate": result.bubble_rate,
            "idle_share": result.idle_share,
        }
        print(
            json.dumps(
                {"format_version": 1, "simulated": True, **shape, **figures, "peak_activation_bytes": peaks}
            )
        )
        return
    print(f"simulated: {name}, {activations}, {schedule.ranks} ranks, {schedule.microbatches} microbatches")
    print(f"step time {result.step_time:.6g}, bubble rate {result.bubble_rate:.4f}")
    for rank, idle in enumerate(result.idle_share):
        print(f"rank {rank}: idle {idle:.1%}" + (f", peak {peaks[rank] / 2**20:.1f} MiB" if peaks else ""))
