"""An agent's model card, for the zoo and the Hub."""

import json
import re
import shlex
from typing import Any

from lispr_wrappers.evaluation.comparison import Evaluation, Score
from lispr_wrappers.policies.agent import AgentInfo
from lispr_wrappers.publishing.redaction import REDACTED
from lispr_wrappers.sources.pool import as_list
from lispr_wrappers.storage.tables import escape_markdown, format_markdown_table
from lispr_wrappers.storage.yaml_files import format_yaml

SOURCE_ONLY_TEXT = "It is that source alone: no learner was shown to be as good."
TAGS = "reinforcement-learning", "stable-baselines3", "lispr"


def _format_code_block(language: str, code: str) -> str:
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", code))])
    return f"{fence}{language}\n{code}\n{fence}\n"


def _format_score_row(name: str, score: Score) -> dict[str, Any]:
    return {
        "policy": name,
        "mean return": f"{score.mean_return:.4g} ± {1.96 * score.std_return / len(score.returns) ** 0.5:.2g}",
        "succeeds": None if score.success_rate is None else f"{score.success_rate:.0%}",
        "source's share of steps": f"{score.source_share:.0%}",
    }


def build_model_card(info: AgentInfo, name: str, has_learner: bool = True) -> str:
    """Markdown with the Hub's metadata. `name` is the agent's argument to `lispr evaluate`."""
    recipe, text = info.recipe or {}, escape_markdown
    option = f"{recipe.get('algo', '')} {'recovery' if info.settings.recovers else 'student'}"
    learner = f"Its {text(option)} option was shaped by {info.steps:,} environment steps."
    parts = [
        f"---\nlibrary_name: lispr-wrappers\npipeline_tag: reinforcement-learning\ntags: {json.dumps(TAGS)}\n---\n",
        f"# {text(name)}\n",
        f"A LISPR main policy for {text(info.env_id or 'an unnamed env')}, with the source {text(info.source_name)}. "
        f"{learner if has_learner else SOURCE_ONLY_TEXT} The source is code, and is not among these files.\n",
    ]
    if info.evaluation:
        scores = Evaluation.model_validate(info.evaluation)
        parts += [
            f"On new episodes from seed {scores.seed}, with 95% intervals:\n",
            format_markdown_table(
                [_format_score_row("this agent", scores.policy), _format_score_row("its source", scores.source)]
            ),
            f"The verdict is {scores.verdict}.\n",
        ]
    else:
        parts.append(f"In training it was {info.evidence or 'never tested'}.\n")
    if info.seed_returns:
        by_seed = ", ".join(f"{value:.4g} (seed {seed})" for seed, value in info.seed_returns.items())
        parts.append(f"It is the median of these training runs: {by_seed}.\n")
    flags = [part for source in as_list(recipe.get("source", "module:attr")) for part in ("--source", source)]
    if ":" in recipe.get("env", "") or not (recipe or info.env_kwargs is not None):
        flags += ["--env", recipe.get("env", "module:Name-v0")]
    env_arguments = recipe.get("env_kwargs", info.env_kwargs) or {}
    if redacted_arguments := {key: "VALUE" for key, value in env_arguments.items() if value == REDACTED}:
        flags += ["--env-kwargs", json.dumps(redacted_arguments)]
    if recipe.get("is_safe"):
        flags += ["--is-safe", recipe["is_safe"]]
    parts.append(_format_code_block("sh", shlex.join(["lispr", "evaluate", name, *flags])))
    if recipe:
        parts += ["To train it again, save this and run `lispr train recipe.yaml --out agent`:\n"]
        entries = {key: item for key, item in recipe.items() if item not in ({}, [], None) or key == "evidence"}
        parts += [_format_code_block("yaml", format_yaml(entries).strip())]
    return "\n".join(parts)
