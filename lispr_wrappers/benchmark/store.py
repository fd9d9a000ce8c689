"""`runs.jsonl`, the one file that holds the runs of an output directory.

Its first line gives the format version. Each later line is a recipe, or a run that refers to a recipe by its id.
"""

import hashlib
import json
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from filelock import FileLock

from lispr_wrappers.benchmark.results import Point, Run, select_recipe_keys
from lispr_wrappers.storage.archive import write_text

RUNS_FILE, LOCK_FILE, FORMAT1_DIRECTORY = "runs.jsonl", ".runs.lock", "runs"
FORMAT_VERSION = 2


@contextmanager
def _locate_errors(location: str) -> Iterator[None]:
    try:
        yield
    except (ValueError, LookupError, TypeError, AttributeError) as error:
        reason = " ".join(str(error).split())[:200]
        raise ValueError(f"Cannot read the stored run in {location}: {type(error).__name__}: {reason}") from error


def _encode_runs(runs: Iterable[Run]) -> str:
    recipes, records = {}, []
    for run in runs:
        record = run.model_dump(exclude_defaults=True, exclude={"curve"})
        configuration = record.pop("configuration")
        recipe = configuration.pop("recipe")
        recipe_id = hashlib.sha256(json.dumps(recipe, sort_keys=True).encode()).hexdigest()[:12]
        recipes[recipe_id] = {"recipe_id": recipe_id, "recipe": recipe}
        columns = {name: [getattr(point, name) for point in run.curve] for name in Point.model_fields}
        curve = {
            name: values
            for name, values in columns.items()
            if any(value != Point.model_fields[name].default for value in values)
        }
        records.append(configuration | {"recipe_id": recipe_id} | record | {"curve": curve})
    lines = [{"format_version": FORMAT_VERSION}, *recipes.values(), *records]
    return "".join(json.dumps(line, separators=(",", ":")) + "\n" for line in lines)


def _read_runs_file(path: Path) -> Iterator[Run]:
    recipes: dict[str, Any] = {}
    for number, line in enumerate(path.read_bytes().splitlines(), 1):
        if not line.strip():
            continue
        with _locate_errors(f"{path}, line {number}"):
            record = json.loads(line)
            if "format_version" in record:
                if record["format_version"] != FORMAT_VERSION:
                    raise ValueError(f"format_version={record['format_version']}; expected {FORMAT_VERSION}.")
            elif "recipe" in record:
                recipes[record["recipe_id"]] = record["recipe"]
            else:
                columns = record["curve"]
                curve = [dict(zip(columns, values, strict=True)) for values in zip(*columns.values(), strict=True)]
                configuration = record | {"recipe": recipes[record["recipe_id"]]}
                yield Run.model_validate(record | {"configuration": configuration, "curve": curve})


def _read_format1_run(path: Path) -> Run:
    with _locate_errors(str(path)):
        record = json.loads(path.read_bytes())
        job, recipe = record["job"], record["job"]["recipe"]
        converted = {
            "configuration": job | {"recipe": select_recipe_keys(recipe, job["method"])},
            "seed": recipe.get("seed", 0),
            "defaults": job.get("defaults", 1),
            "solved": recipe.get("solved"),
            "curve": [point | {"evidence_steps": point["all_steps"] - point["steps"]} for point in record["curve"]],
        }
        return Run.model_validate(record | converted)


class RunStore:
    """The runs of an output directory. Each update holds a file lock and replaces the file atomically."""

    def __init__(self, directory: Path) -> None:
        self.directory = directory
        self.lock = FileLock(directory / LOCK_FILE)

    def load_runs(self) -> list[Run]:
        """Return all runs, oldest first. The files of a format 1 `runs/` directory are imported and left in place."""
        paths = sorted((self.directory / FORMAT1_DIRECTORY).glob("*.json"))
        return self.add_runs(map(_read_format1_run, paths), replace=False)

    def add_runs(self, new_runs: Iterable[Run], replace: bool = True) -> list[Run]:
        """Store `new_runs` and return all runs.

        Of two runs with the same version and seed, a full one is kept over one that stopped at the mark. Between two
        that stopped at the mark, the new one is kept if `replace` is true.
        """
        self.directory.mkdir(parents=True, exist_ok=True)
        path, is_changed = self.directory / RUNS_FILE, False
        with self.lock:
            runs = {(run.version, run.seed): run for run in _read_runs_file(path)} if path.exists() else {}
            for run in new_runs:
                stored = runs.get((run.version, run.seed))
                if stored is None or (stored.until is not None and (replace or run.until is None)):
                    runs[run.version, run.seed], is_changed = run, True
            if is_changed:
                write_text(path, _encode_runs(runs.values()))
        return list(runs.values())
