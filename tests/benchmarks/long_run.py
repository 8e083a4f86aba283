"""The shim's resident memory and the trace's size over a long run of a small job whose length keeps changing.

python tests/benchmarks/long_run.py [STEPS [BUDGET_MB]]
"""

import sys
import tempfile
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from thinning.steady_runs import gemm_flops, report_of, steady_job

MOST_MB, MOST_BYTES_PER_STEP, PARTS = 64, 1000, 10


def main(steps=100_000, budget_mb=256):
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        with (
            steady_job(folder, shim=False) as plain,
            steady_job(folder, FASTMON_DISK_BUDGET_MB=budget_mb) as job,
        ):
            print("  Steps  Shim's memory, MB  Trace, MB")
            rows = []
            for part in range(1, PARTS + 1):
                added_kib = job.order("steps", steps // PARTS) - plain.order("steps", steps // PARTS)
                rows.append((added_kib * 1024 / 1e6, job.trace.stat().st_size))
                print(
                    f"{part * (steps // PARTS):7}  {rows[-1][0]:17.1f}  {rows[-1][1] / 1e6:9.1f}", flush=True
                )
            job.end()
        found = report_of(folder)["ranks"][0]["steps"]
    if sum(step["flops"]["gemm"] for step in found) != sum(map(gemm_flops, range(steps // PARTS * PARTS))):
        sys.exit("The trace lacks some of the work.")
    most_mb, growth = max(mb for mb, _ in rows), (rows[-1][1] - rows[0][1]) / (steps - steps // PARTS)
    print(f"At most {most_mb:.1f} MB of {MOST_MB}, {rows[-1][0] - rows[0][0]:+.1f} MB since the first row.")
    print(f"The trace grew by {growth:.0f} bytes a step (target {MOST_BYTES_PER_STEP}).")
    return most_mb > MOST_MB or growth > MOST_BYTES_PER_STEP


if __name__ == "__main__":
    sys.exit(main(*map(int, sys.argv[1:])))
