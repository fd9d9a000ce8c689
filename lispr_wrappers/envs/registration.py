"""Our Gymnasium ids. Each env's module is imported only when one is made."""

import gymnasium as gym

FAMILIES = {"FourRooms": "four-rooms", "Octogrid": "octogrid", "Lava": "lava", "Spread": "spread", "Tight": "tight"}


def register_envs() -> None:
    """Importing the package calls this."""

    def register(name: str, entry_point: str, steps: int | None, **arguments: object) -> None:
        gym.register(
            f"lispr/{name}-v0", f"lispr_wrappers.envs.{entry_point}", max_episode_steps=steps, kwargs=arguments
        )

    register("MultiRoom", "multiroom:MultiRoom", 100)
    register("BoxWorld", "box_world:BoxWorld", 100)
    register("SocialNavigation", "social_navigation:SocialNavigation", 300)
    register("Walker", "walker:Walker", 534)  # Gymnasium's limits, in steps of three frames.
    register("WalkerHardcore", "walker:Walker", 667, hardcore=True)
    register("QuadrupleTank", "process:QuadrupleTank", 100)
    register("StirredReactor", "process:StirredReactor", 80)
    register("Inventory", "operations:Inventory", 60)
    register("Battery", "operations:Battery", 96)
    register("PickAndPlace", "robots:make_pick_and_place", 50)
    for name, world in FAMILIES.items():
        register(name, "task_families:FamilyTask", 100, world=world)
