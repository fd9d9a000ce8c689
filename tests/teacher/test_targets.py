import pytest
import torch

from lispr_wrappers.teacher.targets import compute_lambda_returns, compute_survival

REWARDS, VALUES = torch.tensor([1.0, 2.0, 4.0]), torch.tensor([10.0, 20.0, 40.0])


@pytest.mark.parametrize(
    ("discounts", "trace_decays", "expected"),
    [
        ([0.5, 0.5, 0.5], 0.0, [6, 12, 24]),
        ([0.5, 0.5, 0.5], 1.0, [8, 14, 24]),
        ([0.5, 0.5, 0.5], 0.5, [6.75, 13, 24]),
        ([0.5, 0.0, 0.5], 1.0, [2, 2, 24]),
        ([0.5, 0.5, 0.5], torch.tensor([1.0, 0.0, 0.0]), [7, 12, 24]),
    ],
)
def test_lambda_returns(discounts, trace_decays, expected):
    assert compute_lambda_returns(REWARDS, torch.tensor(discounts), VALUES, trace_decays).tolist() == expected


def test_survival_excludes_the_steps_own_discount():
    assert compute_survival(torch.tensor([0.5, 0.25, 0.0])).tolist() == [1, 0.5, 0.125]
