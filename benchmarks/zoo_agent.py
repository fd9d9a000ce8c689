"""Puts the median of one or more runs of `lispr train` in the zoo: python benchmarks/zoo_agent.py NAME RUN..."""

import argparse
from pathlib import Path

from lispr_wrappers.policies.agent import load_agent, save_agent
from lispr_wrappers.publishing.card import build_model_card
from lispr_wrappers.publishing.hub import CARD

AGENTS = Path(__file__).parents[1] / "zoo" / "agents"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("name")
    parser.add_argument("runs", nargs="+", type=Path)
    arguments = parser.parse_args()
    agents = {agent.info.recipe["seed"]: agent for agent in (load_agent(run, {}) for run in arguments.runs)}
    returns = {seed: agent.info.evaluation["policy"]["mean_return"] for seed, agent in agents.items()}
    median = agents[sorted(returns, key=returns.get)[(len(returns) - 1) // 2]]
    info = median.info.model_copy(update={"seed_returns": returns if len(returns) > 1 else None})
    directory = AGENTS / arguments.name
    save_agent(directory, median._replace(info=info), overwrite=True)
    (directory / CARD).write_text(build_model_card(info, arguments.name), encoding="utf-8")


if __name__ == "__main__":
    main()
