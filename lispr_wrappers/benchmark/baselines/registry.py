"""The baselines by the names that `lispr bench --method` takes. A new baseline is one module and one entry here."""

from lispr_wrappers.benchmark.baselines import base, demonstrations, jump_start, progressive, residual

# These accept any source, and run by default.
BLACK_BOX_BASELINES: dict[str, type[base.Baseline]] = {
    "scratch": base.Baseline,
    "prefill": demonstrations.Prefill,
    "cloning": demonstrations.Cloning,
    "residual": residual.Residual,
    "jump-start": jump_start.JumpStart,
    "critic-switch": demonstrations.CriticSwitch,
    "resfit": residual.ResFiT,
    "policy-decorator": residual.PolicyDecorator,
    "ibrl": residual.IBRL,
}
BASELINES = BLACK_BOX_BASELINES | {"warm-start": progressive.WarmStart, "progressive": progressive.ProgressiveNetwork}
