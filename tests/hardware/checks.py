"""One row of check-gpu's table: what it needs, and how it turns out."""

from collections.abc import Callable
from dataclasses import dataclass

from end_to_end.running import compare, run_job

OK, MEASURED, FAILED, SKIPPED = "ok", "measured", "FAILED", "skipped"


@dataclass
class Outcome:
    result: str
    detail: str
    more: str = ""  # Lines to print below the row.


@dataclass
class Check:
    name: str
    run: Callable  # Takes a folder, the machine and a time limit, and gives an Outcome.
    gpus: int = 1
    capability: int = 8
    needs: tuple = ()
    alone: bool = False
    memory_gib: int = 4
    seconds: int = 150

    def lack_on(self, machine):
        if self.gpus > len(machine.gpus):
            return f"needs {self.gpus} GPUs"
        if self.capability > machine.gpus[0]["capability"]:
            return f"needs compute capability {self.capability}"
        if missing := [package for package in self.needs if package not in machine.packages]:
            return f"needs {', '.join(missing)}"
        return None


def outcome_of(rows):
    wrong = [f"{row.figure} is {row.reported}, not {row.expected}"[:400] for row in rows if not row.holds]
    if wrong:
        return Outcome(FAILED, f"{len(wrong)} of {len(rows)} figures disagree", "\n".join(wrong[:8]))
    return Outcome(OK, f"{len(rows)} figures agree")


def check_of(case, run=None):
    """By default, it runs the case and holds the report against the job's own account."""

    def run_and_compare(folder, machine, seconds):
        library = "transformers" if "transformers" in machine.packages else "torch"
        run_job(case, folder, timeout=seconds, library=library)
        return outcome_of(compare(case, folder))

    needs = case.gpus, case.capability, case.needs, case.alone, case.memory_gib, case.seconds
    return Check(case.name, run or run_and_compare, *needs)
