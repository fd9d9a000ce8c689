import dataclasses
import enum
import json
import math
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pytest
import torch
from gymnasium import spaces

from lispr_wrappers.storage.serialization import arguments_from_json, arguments_to_json, value_to_json


class Shape(NamedTuple):
    kernel: tuple


@dataclasses.dataclass
class Config:
    shape: Shape


class Mode(enum.IntEnum):
    FAST = 1


def round_trip(value, **custom_objects):
    return arguments_from_json(json.loads(json.dumps(arguments_to_json(value), allow_nan=False)), custom_objects)


@pytest.mark.parametrize(
    "value",
    [
        {"kernel": (3, (1, 2)), "layers": [64], "by_index": {1: "a", (0, 1): None}},
        {"$known": "ReLU", "$custom": 1},
        [math.inf, math.nan, "inf", b"\xff", {1, 2}, slice(0, 3), range(4), Path("weights.pt")],
        [np.float32([[1, np.inf]]), np.zeros((0, 2), np.uint8), np.float32(0.1), np.float64(2), np.True_],
        [torch.tensor([1.5]), torch.float16, torch.Size([2]), spaces.Box(-1, 1, (2,))],
        [torch.nn.Tanh, partial(torch.nn.LeakyReLU, negative_slope=0.2)],
        [Config(Shape((3, 3))), Mode.FAST],
    ],
)
def test_arguments_keep_their_values_and_types(value):
    assert repr(round_trip(value, Config=Config, Shape=Shape, Mode=Mode)) == repr(value)


def test_two_classes_with_one_name_stay_distinct():
    first, second = type("Block", (), {}), type("Block", (), {})
    assert round_trip([first, second, first], **{"Block#1": first, "Block#2": second}) == [first, second, first]
    with pytest.raises(ValueError, match="Block#1"):
        round_trip([first, second], Block=first)


def test_instance_is_not_replaced_by_its_class():
    layer = torch.nn.Dropout(0.3)
    assert round_trip(layer, Dropout=layer) is layer
    with pytest.raises(ValueError, match="instance used in training"):
        round_trip(layer, Dropout=torch.nn.Dropout)


def test_recipe_value_that_cannot_be_restored_is_refused():
    with pytest.raises(ValueError, match="type object"):
        value_to_json({"handle": object()})
