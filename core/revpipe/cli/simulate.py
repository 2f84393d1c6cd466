"""`revpipe simulate`: a schedule's step time, idle share and memory, from given costs."""

import gc
import json
import math
from argparse import Namespace
from pathlib import Path

from tqdm import tqdm

from revpipe.choices import choose
from revpipe.cli.main import COMMANDS
from revpipe.cli.parser import Parser
from revpipe.errors import ConfigError
from revpipe.experiments.parsing import Amount, Count, Size, key_of, parsed
from revpipe.files import write_atomically
from revpipe.policies.estimates import ESTIMATED, uniform_costs
from revpipe.schedule.generators import SCHEDULES, generate
from revpipe.schedule.simulator import lower_bound, peak_memory, timeline
from revpipe.schedule.table import is_file, read_csv, resolve, to_csv
from revpipe.schedule.transfers import Link

_FLAGS = (
    ("schedule", str, "1f1b", f"{', '.join(SCHEDULES)} or a CSV file"),
    ("activations", str, "store", "store; checkpoint and reverse add a forward to each backward"),
    ("ranks", Count, None, "default: 4, or the CSV file's"),
    ("num-microbatches", Count, None, "default: 16, or the CSV file's"),
    ("chunks-per-rank", Count, None, "default: 2 if interleaved, looped-bfs or tapered-v"),
    (
        "taper",
        Amount,
        None,
        "the work of a rank's later stage over its first's (default: 3 if tapered-v, else 1)",
    ),
    (
        "lag",
        Count,
        None,
        "under tapered-v, the microbatches by which a rank trails the one above (default: 2)",
    ),
    ("forward", Amount, "1", "time of the forward pass"),
    ("backward-input", Amount, "1", "time of the input gradient"),
    ("backward-weight", Amount, "1", "time of the weight gradient"),
    ("latency", Amount, "0", "time that any message takes"),
    ("bandwidth", Size, None, "bytes a unit of time, such as 25GB; a rank's transfers then take turns"),
    ("stream-bytes", Size, None, "one microbatch's hidden state; reversal sends two forward, four back"),
    ("block-bytes", Size, None, "what a block stores for one microbatch (default: 16 × stream-bytes)"),
    ("blocks", Amount, "1", "blocks a rank"),
    ("write-csv", Path, None, "also write the schedule to this file"),
)


def _read(arguments: list[str]) -> Namespace:
    about = f"{COMMANDS['simulate']}. Times are one rank's for one microbatch, in any one unit."
    parser = Parser("revpipe simulate", about)
    for flag, _, default, text in _FLAGS:
        text = f"{text} (default: {default})" if default else text
        parser.add_argument(f"--{flag}", default=default, metavar="X", help=text)
    parser.add_argument("--json", action="store_true", help="print one JSON object")
    given = parser.parse(arguments)
    for flag, kind, *_ in _FLAGS:
        if (value := getattr(given, key_of(flag))) is not None:
            setattr(given, key_of(flag), parsed(kind, value, flag))
    return given


def main(arguments: list[str]) -> None:
    given = _read(arguments)
    activations = choose("activations", given.activations, ESTIMATED)
    times = given.forward, given.backward_input, given.backward_weight
    if not any(times):
        raise ConfigError("forward, backward-input and backward-weight cannot all be 0")
    if given.taper == 0:
        raise ConfigError("taper must be above 0")
    stream = given.stream_bytes or 0
    block = given.block_bytes or 16 * stream
    link = Link(given.latency, given.bandwidth or math.inf, serial=bool(given.bandwidth))

    gc.disable()  # there are millions of passes, and none of them is garbage
    with tqdm(desc="simulating", unit=" passes", unit_scale=True, delay=3, leave=False) as bar:
        if is_file(name := given.schedule):
            table = read_csv(name)
            schedule = resolve(name, given.ranks or table.ranks, given.num_microbatches or table.microbatches)
        else:
            name = choose("schedule", name, SCHEDULES)
            chunks = given.chunks_per_rank or SCHEDULES[name].usual_chunks
            schedule = generate(
                name, given.ranks or 4, given.num_microbatches or 16, chunks, given.lag, bar.update
            )
        bar.total = bar.n + sum(map(len, schedule.orders)) * (2 if block else 1)
        costs = uniform_costs(schedule, activations, *times, given.blocks, block, stream, given.taper)
        result = timeline(schedule, costs, link, bar.update)
        peaks = peak_memory(schedule, costs, link, bar.update) if block else None
        bound = lower_bound(schedule, costs, link)
    if given.write_csv:
        write_atomically(given.write_csv.expanduser(), to_csv(schedule))
    if given.json:
        record = {"format_version": 2, "simulated": True, "schedule": name, "activations": activations}
        record |= {"ranks": schedule.ranks, "microbatches": schedule.microbatches}
        record |= {"step_time": result.step_time, "lower_bound": bound, "bubble_rate": result.bubble_rate}
        print(json.dumps(record | {"idle_share": result.idle_share, "peak_activation_bytes": peaks}))
        return
    print(f"simulated: {name}, {activations}, {schedule.ranks} ranks, {schedule.microbatches} microbatches")
    print(f"step time {result.step_time:.6g}, lower bound {bound:.6g}, bubble rate {result.bubble_rate:.4f}")
    for rank, idle in enumerate(result.idle_share):
        print(f"rank {rank}: idle {idle:.1%}" + (f", peak {peaks[rank] / 2**20:.1f} MiB" if peaks else ""))
