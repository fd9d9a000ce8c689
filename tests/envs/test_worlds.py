import gymnasium as gym
import numpy as np
import pytest

from lispr_wrappers import FiniteMDP
from lispr_wrappers.envs import box_world, multiroom
from lispr_wrappers.envs import social_navigation as social
from lispr_wrappers.envs.grids import Grid
from lispr_wrappers.reporting.multiroom_picture import draw_multiroom
from lispr_wrappers.tabular.exact import (
    compute_optimal_action_values,
    expected_return,
    policy_values,
    select_greedy_actions,
)

UP, RIGHT, DOWN, LEFT = range(4)


def test_a_slip_goes_at_a_right_angle():
    grid = Grid(3, 3)
    task = grid.make_task((3, 3), (1, 1), slip=0.2, costs={(1, 2): 0.5})
    middle = grid.state[2, 2]
    cells = [grid.cells[state] for state in task.next_states[middle, UP]]
    assert dict(zip(cells, task.probabilities[middle, UP], strict=True)) == {(2, 3): 0.8, (1, 2): 0.1, (3, 2): 0.1}
    assert task.mean_rewards[middle, UP] == pytest.approx(-0.05)


def test_the_two_room_policy_works_in_the_upper_rooms_alone():
    source = [multiroom.two_room_policy(state) for state in range(104)]
    success = policy_values(FiniteMDP.from_env(gym.make("lispr/MultiRoom-v0")), source, 0.99)
    assert (success > 0).tolist() == [y >= 6 for _, y in multiroom.FOUR_ROOMS.cells]


def test_multiroom_figure_is_drawn(tmp_path):
    draw_multiroom(tmp_path / "rooms.png")
    assert (tmp_path / "rooms.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize(
    ("before", "action", "after", "reward"),
    [
        (((1, 3), (2, 3)), RIGHT, ((2, 3), (3, 3)), 1),
        (((2, 2), (2, 3)), UP, ((2, 3), (2, 4)), 0),
        (((2, 2), (2, 3)), DOWN, ((2, 1), (2, 3)), 0),
        (((2, 2), (1, 2)), LEFT, ((2, 2), (1, 2)), 0),
    ],
)
def test_boxes_are_pushed_but_not_pulled_or_pushed_through_a_wall(before, action, after, reward):
    def encode_state(agent, box):
        return Grid(5, 5).state[agent] * 25 + Grid(5, 5).state[box]

    assert box_world.make_box_task(5).step(encode_state(*before), action, 0.5) == (
        encode_state(*after),
        reward,
        bool(reward),
    )


def test_every_start_of_the_box_world_can_be_solved_but_most_not_by_the_source():
    task = box_world.make_box_task(box_world.LARGE_ROOM)
    assert expected_return(
        task, select_greedy_actions(compute_optimal_action_values(task, 0.99)), 100
    ) == pytest.approx(1)
    assert 0.25 < expected_return(task, list(map(box_world.small_room_policy, range(task.states))), 100) < 0.35


def test_the_lidar_sees_the_nearest_surface():
    readings = social.scan_lidar(np.array([[1.3, 0.0], [2.5, 0.0], [0.0, -9.0]]))
    assert readings[0] == pytest.approx(1 - 1 / social.LIDAR_RANGE)
    assert not readings[2:-1].any()


def test_a_summary_shows_where_a_pedestrian_is_and_that_they_approach():
    def summarise_path(*path):
        scans = np.concatenate([social.scan_lidar(position[None]) for position in np.linspace(*path, social.HISTORY)])
        return social.summarise_scans(scans, np.zeros(2))[:-2].reshape(2, -1)

    (standing, no_change), (_, nearing) = summarise_path([1, 0], [1, 0]), summarise_path([2, 0], [1, 0])
    assert standing[1] > 0 > summarise_path([-1, 0], [-1, 0])[0, 1]
    assert no_change == pytest.approx(0)
    assert nearing[0] > 0
    env = gym.make("lispr/SocialNavigation-v0", summary=True)
    assert env.reset(seed=0)[0] in env.observation_space
    moved = [env.step(np.float32([1, 0]))[0][-4:-2] for _ in range(12)]
    assert moved[-1] == pytest.approx([2 * 9 * social.STEP, 0])
    assert env.reset(seed=0)[0][-4:-2].tolist() == [0, 0]


def navigate(episodes, **arguments):
    env, ends, closest = gym.make("lispr/SocialNavigation-v0", **arguments), [], np.inf
    for seed in range(episodes):
        (observation, _), rewards, over = env.reset(seed=seed), [], False
        while not over:
            earlier = observation
            observation, reward, over, _, info = env.step(social.go_straight(observation))
            rewards.append(reward)
            closest = min(closest, np.linalg.norm(np.subtract(*env.unwrapped.pedestrians[:2])))
        assert (observation[: -2 - social.BEAMS] == earlier[social.BEAMS : -2]).all()
        ends.append((info["is_success"], rewards[-1], sum(rewards[:-1])))
    return *np.transpose(ends), closest


def test_going_straight_succeeds_two_times_in_three_among_pedestrians_who_avoid_each_other():
    successes, last_rewards, others, closest = navigate(400)
    assert successes.mean() == pytest.approx(0.67, abs=0.05)
    assert (last_rewards == 2 * successes - 1).all()
    assert not others.any()
    assert 0.99 < closest / (2 * social.PEDESTRIAN_RADIUS) < 1.1


def test_shaped_reward_increases_with_progress():
    successes, _, others, _ = navigate(10, shaped=True)
    assert (others[successes > 0] > 0.5).all()


def test_the_walker_holds_an_action_for_three_frames():
    env, plain, action = (
        gym.make("lispr/WalkerHardcore-v0"),
        gym.make("BipedalWalkerHardcore-v3"),
        np.ones(4, np.float32),
    )
    env.reset(seed=3)
    plain.reset(seed=3)
    for _ in range(2):  # Its own `reset` takes one step, which here is three frames.
        plain.step(0 * action)
    frames = [plain.step(action) for _ in range(3)]
    observation, reward, _, _, info = env.step(action)
    np.testing.assert_array_equal(observation, frames[-1][0])
    assert reward == pytest.approx(sum(frame[1] for frame in frames))
    assert abs(info["distance"]) < 0.2
