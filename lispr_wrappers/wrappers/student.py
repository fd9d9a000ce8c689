"""The student option (Algorithm 1)."""

from lispr_wrappers.wrappers.base import OptionsWrapper


class StudentWrapper(OptionsWrapper):
    """Lets a learner improve on a source with corrections that a teacher plans, or by maximising the env's reward.

    With the teacher, the learner observes the standardised observation and the source's action. `docs/teacher.md` says
    when there is none. The learner proposes an action at every step, and the gate runs either that or the source's.
    `info["source_acted"]` says which. Train it with a `SuccessPredictorCallback`.

    Args:
        env: A Gymnasium env, with its `TimeLimit` and every wrapper that changes what it means already on.
        source: A controller, its name as `module:attr` or a `Source`, or a list of them. In each state the one with
            the highest G is the primal.
        preset: "default", or "paper" for the configuration of Graves et al.
        is_safe: A function of (observation, action). Where it returns False, the source acts instead.
        **settings: Any field of `Settings`.
    """

    recovers = False
