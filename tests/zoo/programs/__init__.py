"""The zoo's programs: functions that take a Job. Weights are random, and nothing is downloaded."""

import fnmatch
import functools
import hashlib
import importlib
import pkgutil
import re
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

SEEDS = 30
TRANSFORMERS = ("transformers.modeling_utils", "transformers.generation.utils")
FOLDER = Path(__file__).parent
registry = {}


@dataclass
class Program:
    name: str
    function: Callable
    imports: tuple = ()  # Imported before the fork, to save time. They must not start CUDA.
    processes: int = 1
    cards: int = 1  # For each process.

    @property
    def gpus(self):
        return self.processes * self.cards

    def source_digest(self):
        """Of the files on which the program's truth depends."""
        own = Path(getattr(self.function, "func", self.function).__code__.co_filename)
        shared = [
            FOLDER / "parts.py",
            *(FOLDER.parent / f"{name}.py" for name in ("job", "counting", "truth")),
        ]
        return hashlib.sha256(b"".join(path.read_bytes() for path in [own, *shared])).hexdigest()[:16]


def program(*imports, **options):
    def register(function):
        assert function.__name__ not in registry
        registry[function.__name__] = Program(function.__name__, function, imports, **options)
        return function

    return register


def matching(patterns):
    """Any seed_N may be named, also beyond those that a glob gives."""
    modules = {
        module.name: importlib.import_module(f"{__name__}.{module.name}")
        for module in pkgutil.iter_modules(__path__)
    }
    named_seeds = [int(pattern[5:]) for pattern in patterns if re.fullmatch(r"seed_\d+", pattern)]
    for seed in [*range(SEEDS), *named_seeds]:
        registry[f"seed_{seed}"] = Program(f"seed_{seed}", functools.partial(modules["generated"].run, seed))
    return [found for name, found in registry.items() if any(fnmatch.fnmatch(name, p) for p in patterns)]
