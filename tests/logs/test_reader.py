import numpy as np
import pytest
from gymnasium import spaces
from toy import ACTIONS, OBSERVATIONS

from lispr_wrappers.logs.reader import read_logs

VECTOR, VALVES = spaces.Box(0.0, 9.0, (2,)), spaces.Box(np.float32([0, -np.pi]), np.float32([10, np.pi]))


def make_arrays(**changes):
    states = np.arange(10.0).reshape(5, 2)
    arrays = {"observations": states[:-1], "actions": np.ones((4, 2)), "rewards": np.arange(4.0)}
    flags = {"terminations": np.zeros(4, bool), "truncations": np.zeros(4, bool)}
    return arrays | {"next_observations": states[1:].copy()} | flags | changes


def sample_rows(space, count):
    samples = [space.sample() for _ in range(count)]
    is_dict = isinstance(space, spaces.Dict)
    return {key: np.array([sample[key] for sample in samples]) for key in space} if is_dict else np.array(samples)


@pytest.mark.parametrize("action_space", ACTIONS.values(), ids=ACTIONS)
@pytest.mark.parametrize("space", OBSERVATIONS.values(), ids=OBSERVATIONS)
def test_npz_round_trips_every_space(space, action_space, tmp_path):
    arrays, expected = make_arrays(actions=sample_rows(action_space, 4)), []
    for name in ("observations", "next_observations"):
        rows = sample_rows(space, 4)
        leaves = {f"{name}.{key}": rows[key] for key in rows} if isinstance(rows, dict) else {name: rows}
        arrays |= leaves
        expected += leaves.values()
    np.savez(tmp_path / "logs.npz", **arrays)
    logged = read_logs(tmp_path / "logs.npz", space, action_space)
    actual = (*logged.observations, *logged.next_observations, logged.actions)
    for array, expected_array in zip(actual, [*expected, arrays["actions"]], strict=True):
        np.testing.assert_array_equal(array, expected_array, strict=True)


def test_discontinuity_starts_an_episode():
    arrays = make_arrays(terminations=[0, 0, 1, 0])
    arrays["next_observations"][0, 1] = 7
    logged = read_logs(arrays, VECTOR, VALVES)
    assert logged.truncations.tolist() == [True, False, False, True]
    assert logged.episode_starts.tolist() == [True, True, False, True]


@pytest.mark.parametrize("printed", [3.142, 3.1416, 3.141593, -3.142])
def test_rounded_bound_is_clipped(printed):
    logged = read_logs(make_arrays(actions=np.tile([10, printed], (4, 1))), VECTOR, VALVES)
    assert abs(logged.actions[0]).tolist() == VALVES.high.tolist()


@pytest.mark.parametrize(
    ("name", "index", "value", "message"),
    [
        ("actions", (2, 1), 3.15, "'actions', row 2, column 1: expected an action from -3.14159 to 3.14159, got 3.15"),
        ("actions", (3, 0), 10.01, "'actions', row 3, column 0"),
        ("observations", (1, 0), np.nan, "'observations', row 1, column 0: expected a finite number, got NaN"),
        ("next_observations", (1, 1), 1e60, "'next_observations', row 1, column 1: .* fits float32"),
        ("rewards", 3, np.inf, "'rewards', row 3: expected a finite number, got inf"),
        ("terminations", 1, 2, "'terminations', row 1: expected an integer from 0 to 1"),
    ],
)
def test_invalid_value_is_located(name, index, value, message):
    values = make_arrays()[name].astype(float)
    values[index] = value
    with pytest.raises(ValueError, match=message):
        read_logs(make_arrays(**{name: values}), VECTOR, VALVES)


@pytest.mark.parametrize("action", [0.5, 2, -2])
def test_discrete_action_must_be_a_category(action):
    with pytest.raises(ValueError, match="'actions', row 1: expected an integer from -1 to 1"):
        read_logs(make_arrays(actions=[0, action, 0, 0]), VECTOR, ACTIONS["Discrete"])


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"rewards": np.zeros(3)}, r"'rewards': expected shape \(4,\).* got \(3,\)"),
        ({"observations": np.zeros((5, 2))}, r"'observations': expected shape \(4, 2\)"),
        ({"actions": np.zeros((4, 3))}, r"'actions': expected shape \(4, 2\)"),
        ({"actions": [[1, 1], [1]]}, "'actions': expected a rectangular"),
        ({"rewards": list("abcd")}, "'rewards': expected numbers"),
        ({name: [] for name in make_arrays()}, "at least one step"),
    ],
)
def test_invalid_array_is_named(changes, message):
    with pytest.raises(ValueError, match=message):
        read_logs(make_arrays(**changes), VECTOR, VALVES)


def test_invalid_files_are_rejected(tmp_path):
    path = tmp_path / "logs.npz"
    np.savez(path, **make_arrays(rewards=np.array([{}] * 4)))
    with pytest.raises(ValueError, match=r"'rewards'.*allow_pickle"):
        read_logs(path, VECTOR, VALVES)
    path.write_bytes(path.read_bytes()[:200])
    with pytest.raises(ValueError, match="complete file"):
        read_logs(path, VECTOR, VALVES)
    np.savez(path, observations=np.zeros((4, 2)))
    with pytest.raises(ValueError, match="expected an array 'actions'"):
        read_logs(path, VECTOR, VALVES)
    with pytest.raises(ValueError, match="needs the names of its columns"):
        read_logs("logs.csv", VECTOR, VALVES)


@pytest.mark.filterwarnings("ignore::UserWarning")  # Minari asks for a description of the dataset.
def test_minari_dataset_and_local_id(tmp_path, monkeypatch):
    import minari
    from minari.data_collector import EpisodeBuffer

    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))
    space, actions = spaces.Dict({"cell": spaces.Discrete(9)}), spaces.Discrete(2)
    episodes = [
        EpisodeBuffer(None, None, None, {"cell": cells}, [0, 1], [1.0, 2.0], [False, terminated], [False, False], {})
        for cells, terminated in (([0, 1, 2], False), ([2, 3, 4], True))
    ]
    dataset = minari.create_dataset_from_buffers(
        "plant/pid-v0", episodes, observation_space=space, action_space=actions
    )
    for logs in (dataset, "plant/pid-v0"):
        logged = read_logs(logs, space, actions)
        assert (logged.observations[0].tolist(), logged.next_observations[0].tolist()) == ([0, 1, 2, 3], [1, 2, 3, 4])
        assert (logged.truncations.tolist(), logged.terminations.tolist()) == ([0, 1, 0, 0], [0, 0, 0, 1])
    with pytest.raises(FileNotFoundError, match="minari download plant/other-v0"):
        read_logs("plant/other-v0", space, actions)
