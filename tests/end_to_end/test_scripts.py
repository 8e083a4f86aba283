import os
import re
import subprocess

from support.paths import ROOT


def run(*command, cwd, **variables):
    return subprocess.run(
        command, cwd=cwd, env=os.environ | variables, capture_output=True, text=True, timeout=900
    )


def test_demo_prints_a_report_that_fits_one_screen(tmp_path):
    done = run(ROOT / "scripts/demo", cwd=tmp_path, CUDA_VISIBLE_DEVICES="0,1")
    assert done.returncode == 0, done.stderr
    report = run(ROOT / "build/bin/fastmon", "report", cwd=tmp_path).stdout
    assert report in done.stdout
    lines = report.splitlines()
    # A busy machine can slow the job down, and then the report leads with that.
    assert re.match(r"(Slowed down(.+\n)+\n)?Model size: 124M \(124439808 params\)", report), report
    assert len(lines) <= 50
    assert max(map(len, lines)) <= 80
