"""FLOPs and kernel classes in traces from real GPUs, against references that fastmon had no part in."""

import collections
import csv
import gzip
import json
import subprocess

import pytest
from support.paths import FASTMON


def report(path):
    return json.loads(
        subprocess.run([FASTMON, "report", "--json", path], capture_output=True, check=True).stdout
    )
