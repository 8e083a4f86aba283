"""Measures how fast `fastmon report` reads torch.profiler traces, and in how much memory.

    tests/benchmarks/reading peer FOLDER   beside HolisticTraceAnalysis, in alternating rounds
    tests/benchmarks/reading long TRACE    on that trace's steps, repeated up to 2 GB

Exits with 1 if a target is missed.
"""

import argparse
import gzip
import json
import re
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

FASTMON = Path(__file__).resolve().parents[2] / "build/bin/fastmon"

# Times itself, which leaves out Python's start and its imports.
PEER = """
import sys, time
from hta.trace_analysis import TraceAnalysis
start = time.perf_counter()
TraceAnalysis(trace_dir=sys.argv[1]).get_temporal_breakdown(visualize=False)
print(time.perf_counter() - start)
"""


class Cost(NamedTuple):
    seconds: float
    cpu_seconds: float
    megabytes: float  # Of the largest process, where there are several.

    def __str__(self):
        return f"{self.seconds:7.3f} s  {self.cpu_seconds:7.2f} s CPU  {self.megabytes:5.0f} MB"


def measure(*command):
    start = time.perf_counter()
    done = subprocess.run(["time", "-f", "\n%U %S %M", *command], capture_output=True, text=True)
    seconds = time.perf_counter() - start
    if done.returncode != 0:
        sys.exit(done.stderr)
    user, system, kibibytes = map(float, done.stderr.splitlines()[-1].split())
    return Cost(seconds, user + system, kibibytes * 1024 / 1e6), done.stdout


def median(costs):
    return Cost(*map(statistics.median, zip(*costs, strict=True)))


def beside_peer(folder, rounds):
    ours, theirs = [], []
    for _ in range(rounds):
        ours.append(measure(FASTMON, "report", folder)[0])
        cost, output = measure(sys.executable, "-c", PEER, folder)
        theirs.append(cost._replace(seconds=float(output.splitlines()[-1])))
    for name, costs in [("fastmon report", ours), ("HolisticTraceAnalysis", theirs)]:
        print(f"{name:22}{median(costs)}  ({min(costs).seconds:.3f} to {max(costs).seconds:.3f} s)")
    speed = median(theirs).seconds / median(ours).seconds
    memory = median(ours).megabytes / median(theirs).megabytes
    print(f"{speed:.1f} times as fast (target: 10), in {memory:.0%} of the memory (target: 50%)")
    return speed >= 10 and memory <= 0.5


def write_repeated(trace, size, path):
    """Repeats the events with later times and ids, and keeps ops ahead of GPU work as the profiler does."""
    events = [event for event in trace["traceEvents"] if event["ph"] != "M"]
    times = [event["ts"] for event in events]
    strides = {"ts": int(max(times) - min(times)) + 1}
    for key in ("correlation", "External id"):
        strides[key] = max(event.get("args", {}).get(key, 0) for event in events) + 1
    host = ("cpu_op", "user_annotation")
    texts = [
        "".join(json.dumps(event) + ",\n" for event in events if (event.get("cat") in host) == on_host)
        for on_host in (True, False)
    ]
    with path.open("w") as out:
        header = {key: value for key, value in trace.items() if key != "traceEvents"}
        out.write(json.dumps(header)[:-1] + ', "traceEvents": [\n')
        for text in texts:
            parts = re.split(r'"(ts|correlation|External id)": (\d+)', text)
            fields = list(zip(parts[::3], parts[1::3], map(int, parts[2::3]), strict=False))
            for copy in range(round(size / sum(map(len, texts)))):
                out.writelines(f'{lead}"{key}": {value + copy * strides[key]}' for lead, key, value in fields)
                out.write(parts[-1])
        out.write("{}]}\n")


def on_long_traces(source, rounds):
    content = source.read_bytes()
    trace = json.loads(gzip.decompress(content) if source.suffix == ".gz" else content)
    paces = []
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "long.json"
        for size in (0.5e9, 1e9, 2e9):
            write_repeated(trace, size, path)
            gigabytes = path.stat().st_size / 1e9
            cost = median([measure(FASTMON, "report", path)[0] for _ in range(rounds)])
            paces.append(cost.cpu_seconds / gigabytes)
            print(f"{gigabytes:4.2f} GB {cost}  {paces[-1]:.2f} s CPU per GB", flush=True)
    print("Targets: at most 500 MB, and the last pace within 25% of the first")
    return cost.megabytes <= 500 and paces[-1] <= 1.25 * paces[0]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("benchmark", choices=["peer", "long"])
    parser.add_argument("path", type=Path)
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()
    benchmark = beside_peer if arguments.benchmark == "peer" else on_long_traces
    sys.exit(0 if benchmark(arguments.path, arguments.rounds) else 1)


if __name__ == "__main__":
    main()
