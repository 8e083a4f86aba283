"""The size of the HTML report and the time that Chromium takes to draw it. Usage: page.py [TRACES]"""

import statistics
import sys
import tempfile
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1]))
from views.made_up_run import write_run
from views.viewers import chromium, report_page

ROUNDS = 5
DRAWN = "new Promise(done => requestAnimationFrame(() => setTimeout(() => done(performance.now()))))"

with tempfile.TemporaryDirectory() as folder, chromium() as browser:
    path, times = Path(folder, "report.html"), []
    traces = (
        sys.argv[1] if sys.argv[1:] else write_run(Path(folder, "run"), ranks=1024, steps=64, slow_rank=700)
    )
    for _ in range(ROUNDS):
        with report_page(browser, traces, path, "--force") as page:
            times.append(page.evaluate(DRAWN) / 1000)
    megabytes, median = path.stat().st_size / 1e6, statistics.median(times)
    print(f"{megabytes:.2f} MB, drawn in {median:.2f} s (at most {max(times):.2f})")
