"""The trained agents that are installed with the package. Listing them imports no learner."""

import json
from importlib.resources import files
from pathlib import Path
from typing import Any

from lispr_wrappers.storage.archive import MANIFEST


def get_zoo_directories() -> dict[str, Path]:
    """Each agent's directory, by name."""
    return {
        path.parent.name: path.parent
        for path in sorted(Path(str(files("lispr_wrappers.zoo") / "agents")).glob(f"*/{MANIFEST}"))
    }


def zoo_agents() -> list[dict[str, Any]]:
    """Each agent's name, task, steps and scores."""
    agents = []
    for name, directory in get_zoo_directories().items():
        info = json.loads((directory / MANIFEST).read_bytes())["info"]
        task = {key: info["recipe"][key] for key in ("env", "source", "algo", "wrapper")}
        scores = {f"{side}_return": info["evaluation"][side]["mean_return"] for side in ("policy", "source")}
        agents.append({"name": name, **task, "steps": info["steps"], **scores})
    return agents
