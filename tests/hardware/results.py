"""The outcomes so far, kept in the output folder so that a later call can go on from them."""

import dataclasses
import hashlib
import json
import os

from hardware.checks import MEASURED, OK, Outcome
from support.paths import FASTMON, SHIM

NAME = "results.json"


def subject_of(machine):
    """An outcome says nothing of other binaries, another card or another release of the libraries."""
    digest = hashlib.sha256(SHIM.read_bytes() + FASTMON.read_bytes()).hexdigest()
    quirks = os.environ.get("NULLGPU_QUIRKS", "") if machine.modelled else None
    return {"binaries": digest, "card": machine.gpus[0]["name"], "null_gpu": quirks} | machine.versions


class Results:
    def __init__(self, folder, machine):
        self.path, self.machine, self.subject = folder / NAME, machine, subject_of(machine)
        self.outcomes, self.seconds, self.changed = {}, {}, []
        if self.path.exists():
            saved = json.loads(self.path.read_text())
            self.changed = [key for key, value in self.subject.items() if saved["subject"].get(key) != value]
            for name, case in saved["cases"].items():
                self.seconds[name] = case.pop("seconds")
                self.outcomes[name] = Outcome(**case)

    def result_of(self, name):
        return self.outcomes[name].result if name in self.outcomes else None

    def passed(self, name):
        return self.result_of(name) in (OK, MEASURED)

    def note(self, name, outcome, seconds):
        self.outcomes[name], self.seconds[name] = outcome, round(seconds, 1)

    def save(self):
        """Gives the text that it wrote."""
        cases = {
            name: dataclasses.asdict(outcome) | {"seconds": self.seconds[name]}
            for name, outcome in self.outcomes.items()
        }
        facts = {"subject": self.subject, "machine": dataclasses.asdict(self.machine), "cases": cases}
        text, draft = json.dumps(facts, indent=1), self.path.with_name(f".{NAME}.new")
        draft.write_text(text)
        draft.replace(self.path)
        return text
