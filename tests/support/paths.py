import os
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
FASTMON = ROOT / "build/bin/fastmon"
SHIM = ROOT / "build/lib/libfastmon.so"
NULLGPU = ROOT / "scripts/nullgpu"
JOBS = ROOT / "tests/jobs"
PYTHON = os.environ.get("FASTMON_PYTHON") or str(ROOT / ".venv/bin/python")
A100 = "NVIDIA A100-SXM4-80GB"
