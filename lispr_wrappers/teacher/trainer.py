"""Fits the world model to stored transitions, and improves the planner by gradients through imagined rollouts."""

import copy

import numpy as np
import torch

from lispr_wrappers.predictor.ensemble import EPSILON, Optimizer
from lispr_wrappers.predictor.weights import Weights, add_prefix, read_weights, select_prefix, write_weights
from lispr_wrappers.teacher.data import TransitionReader, Transitions, compute_scales
from lispr_wrappers.teacher.model import MEMBER_COUNT, Prediction
from lispr_wrappers.teacher.planner import CorrectionPlanner, Planner
from lispr_wrappers.teacher.relevance import compute_relevance_penalty, draw_probe_shifts
from lispr_wrappers.teacher.targets import compute_lambda_returns, compute_model_loss, compute_survival

# One update takes this many gradient steps on the dynamics and on the value, and one on the planner.
STEPS_PER_UPDATE = 2
# An untrained model shows only what an action costs at once, and a planner that follows it saturates. So the dynamics
# are fitted first, and the planner's rate rises from 0 while the value is.
FIRST_MODEL_STEPS, WARM_UP_UPDATES = 150, 100
EARLY_UPDATES, EARLY_MODEL_STEPS = 200, 6  # In these updates the plan is limited by the fit, not by the data.
MODEL_BATCH, TERMINAL_BATCH = 256, 16
ROLLOUT_COUNT, ROLLOUT_LENGTH, ROLLOUT_TRACE_DECAY = 32, 10, 0.95  # Imagined, for each member.
# A perturbed first action has the value fitted beside the plan's own path, where the gate will ask for it. Later
# actions get this share of that noise, so that a plan which runs into a saturation still has a gradient.
LATER_ACTION_NOISE = 0.25
WINDOW_COUNT, WINDOW_LENGTH, WINDOW_TRACE_DECAY = 24, 8, 0.9  # Of real steps.
MODEL_RATE, VALUE_RATE, PLANNER_RATE, MODEL_WEIGHT_DECAY = 8e-3, 5e-3, 5e-3, 0.2
# About twice the usual norm. A first contact or setpoint change can exceed it a millionfold, and Adam's second moment
# would then stop all learning for thousands of steps.
MAX_MODEL_GRADIENT = 5.0
FULL_RATE_UPDATES, RATE_DECAY_EXPONENT = 400, 0.5  # The learning rates fall after these, so that the plan settles.
VALUE_AVERAGING = 0.2
LEVEL_GAIN = 0.3  # The share of the value's mean error that is moved into its level at once.
STATISTICS_MEMORY = 50  # In updates.
# The horizon 1 / (1 - γ) grows from this by one per this many steps, until γ is the learner's. A value over a short
# horizon is accurate soon, and is a good start for the next longer one. But it would hide what termination pays.
FIRST_HORIZON, STEPS_PER_HORIZON_STEP, LONGEST_HORIZON = 25, 150, 1000
SCALE_REFRESH_GROWTH, SCALE_SAMPLE = 1.2, 10_000
# The reach of a correction is this many deviations of the source's own actions, or of the planned corrections.
REACH_DEVIATIONS, MIN_REACH, MAX_REACH_DEVIATIONS = 3.0, 0.1, 10.0
MIN_INTEGER_REACH = 2  # In steps of an integer action. Rounding would remove smaller noise and corrections.


class TeacherTrainer:
    """Owns the trainable world model and the planner.

    Attributes:
        model: The world model for decisions. Its value network is a running average of the trained one.
        update_count: How many updates it has had.
    """

    def __init__(self, planner: Planner, reader: TransitionReader, gamma: float, rng: np.random.Generator) -> None:
        self.planner, self.reader, self.rng, self._gamma = planner, reader, rng, gamma
        self.model = model = planner.model
        self._trained_value = copy.deepcopy(model.value)
        dynamics = [*model.dynamics.parameters(), model.linear_dynamics]
        self._optimizers = {
            "model": Optimizer(dynamics, MODEL_RATE, MODEL_WEIGHT_DECAY),
            "value": Optimizer(list(self._trained_value.parameters()), VALUE_RATE),
            "planner": Optimizer(list(self.planner.network.parameters()), PLANNER_RATE),
        }
        self._averaged_value = list(model.value.requires_grad_(False).parameters())
        self.update_count = self._scaled_at = 0
        self._averages: Weights = {"slope": np.zeros(1), "squared_corrections": np.zeros(model.encoder.action_size)}

    def refresh_scales(self, force: bool = False) -> None:
        """Measure the data again if it has grown enough since the last time, or holds its first termination."""
        buffer, model = self.reader.buffer, self.model
        could_terminate = model.scales["can_terminate"][0]
        first_termination = self.update_count and not could_terminate and len(buffer.get_terminal_rows())
        if not (force or first_termination or buffer.training_count > SCALE_REFRESH_GROWTH * self._scaled_at):
            return
        self._scaled_at, old_termination_value = buffer.training_count, model.termination_value
        rows = self.rng.choice(len(buffer), min(len(buffer), SCALE_SAMPLE), replace=False)
        scales = compute_scales(self.reader.read(rows), buffer.rows["reward"][buffer.get_terminal_rows()])
        if could_terminate and not scales["can_terminate"][0]:  # The last terminal row has left the buffer.
            del scales["can_terminate"], scales["terminal_reward"]
        model.set_scales(scales)
        if self.update_count:  # Values are relative to the mean reward, which has just moved.
            model.set_scales({"value": model.scales["value"] + [model.termination_value - old_termination_value, 0]})
        self._refresh_reach()

    def _refresh_reach(self) -> None:
        scales, size = self.model.scales, self.model.encoder.action_size
        spans = (scales["high"] - scales["low"])[-size:]
        source_deviations = scales["state_deviation"][-size:] * (spans > 1)  # A constant action has none.
        # Where the declared bounds are far wider than any useful action, a share of their range would be too much.
        minimum = np.where(spans > 1, np.minimum(MIN_REACH, MAX_REACH_DEVIATIONS * source_deviations), MIN_REACH)
        minimum = np.maximum(minimum, MIN_INTEGER_REACH * self.model.encoder.actions.resolution)
        deviations = np.maximum(source_deviations, np.sqrt(self._averages["squared_corrections"]))
        reach = np.maximum(REACH_DEVIATIONS * deviations, minimum)
        self.model.set_scales({"reach": np.minimum(reach, self.model.encoder.actions.max_reach)})

    @property
    def _rate_factor(self) -> float:
        return min(FULL_RATE_UPDATES / self.update_count, 1.0) ** RATE_DECAY_EXPONENT

    def _average(self, average: np.ndarray, value: np.ndarray | float) -> np.ndarray:
        return average + (value - average) / min(self.update_count, STATISTICS_MEMORY)

    def _draw_noise(self, *shape: int) -> torch.Tensor:
        return self.model.to_tensor(self.rng.standard_normal(shape, np.float32))

    def update(self, steps: int, is_source_dominated: bool = False) -> None:
        """Improve the dynamics, the planner and the value, over the horizon that `steps` of experience support."""
        self.update_count += 1
        growing = FIRST_HORIZON + steps / STEPS_PER_HORIZON_STEP
        can_terminate = self.model.scales["can_terminate"][0]
        horizon = LONGEST_HORIZON if can_terminate else min(growing, LONGEST_HORIZON)
        gamma = min(self._gamma, 1 - 1 / horizon)
        # With termination the gate falls back to the source in doubt, and so to a source that always fails.
        ignores_source = is_source_dominated and can_terminate and isinstance(self.planner, CorrectionPlanner)
        self.model.set_scales({"gamma": np.array([gamma]), "ignores_source": np.array([ignores_source])})
        model_step_count = EARLY_MODEL_STEPS if self.update_count <= EARLY_UPDATES else STEPS_PER_UPDATE
        for _ in range(FIRST_MODEL_STEPS if self.update_count == 1 else model_step_count):
            states = self._update_dynamics()
        imagined = self._update_planner(states[: MEMBER_COUNT * ROLLOUT_COUNT].reshape(MEMBER_COUNT, ROLLOUT_COUNT, -1))
        with torch.no_grad():
            real = self._compute_real_targets()
        self._update_value(*(torch.cat(parts, 1) for parts in zip(imagined, real, strict=True)))

    def _to_tensors(self, batch: Transitions) -> tuple[torch.Tensor, ...]:
        """The standardised states, the actions and the termination flags."""
        return tuple(map(self.model.to_tensor, (self.model.standardize(batch.states), batch.actions, batch.terminated)))

    def _update_dynamics(self) -> torch.Tensor:
        """One gradient step. Returns the states of its batch."""
        model, buffer, scales = self.model, self.reader.buffer, self.model.scales
        rows = buffer.sample(self.rng, MODEL_BATCH)
        if scales["can_terminate"][0] and len(terminal_rows := buffer.get_terminal_rows()):
            rows = np.concatenate([rows, self.rng.choice(terminal_rows, TERMINAL_BATCH)])
        batch = self.reader.read(rows)
        changes = (batch.next_states - batch.states) / scales["state_deviation"] - scales["change_mean"]
        rewards, terminal_rewards = (
            (batch.rewards - scales[name][0]) / (scales[name][1] or np.inf) for name in ("reward", "terminal_reward")
        )
        targets = np.column_stack([changes / scales["change_deviation"], rewards])
        states, actions, terminated = self._to_tensors(batch)
        prediction, penalty = self._predict_with_penalty(states, actions)
        loss = compute_model_loss(
            prediction, model.to_tensor(targets), model.to_tensor(terminal_rewards), terminated, MODEL_BATCH
        )
        self._optimizers["model"].minimize(loss + penalty, self._rate_factor, MAX_MODEL_GRADIENT)
        return states

    def _predict_with_penalty(self, states: torch.Tensor, actions: torch.Tensor) -> tuple[Prediction, torch.Tensor]:
        """The prediction for a batch and the relevance penalty, from one forward pass."""
        model, sizes = self.model, [states.shape[1], actions.shape[1]]
        state_shifts, action_shifts = model.to_tensor(draw_probe_shifts(sum(sizes), self.rng)).split(sizes, 1)
        row_count, probe_count = len(states), len(state_shifts)
        outputs = model.predict(
            torch.cat([states, states[:probe_count] + state_shifts]),
            torch.cat([actions, actions[:probe_count] + action_shifts * model.tensors.action_deviation]),
        )
        prediction = Prediction(*(part[:, :row_count] for part in outputs))
        changes, deviations = outputs.means[:, row_count:] - outputs.means[:, :probe_count], prediction.log_deviations
        return prediction, compute_relevance_penalty(changes, deviations.exp(), sum(sizes), len(self.reader.buffer))

    def _update_planner(self, first_states: torch.Tensor) -> tuple[torch.Tensor, ...]:
        """One gradient step up the λ-returns of imagined rollouts. Returns their states, returns and weights."""
        model, planner = self.model, self.planner
        noise = self._draw_noise(ROLLOUT_LENGTH, *first_states.shape[:-1], model.encoder.size + 1)
        action_noise = self._draw_noise(ROLLOUT_LENGTH, *first_states.shape[:-1], model.encoder.action_size)
        action_noise[1:] *= LATER_ACTION_NOISE
        states, actions, predictions = [first_states], list[torch.Tensor](), []
        for step_noise, step_action_noise in zip(noise, action_noise, strict=True):
            actions.append(planner.act(states[-1], step_action_noise).requires_grad_())
            predictions.append(model.predict(states[-1], actions[-1]))
            states.append(model.advance(states[-1], predictions[-1], step_noise))
        stacked = Prediction(*(torch.stack(parts, 2) for parts in zip(*predictions, strict=True)))
        rewards, discounts = model.compute_rewards(stacked)
        next_states = torch.stack(states[1:], 2).flatten(1, 2)
        next_values = model.estimate_values(next_states).reshape(rewards.shape)
        returns = compute_lambda_returns(rewards, discounts, next_values, ROLLOUT_TRACE_DECAY)
        unit = model.scales["reward"][1] or 1.0
        gradients = torch.stack(torch.autograd.grad(returns[..., 0].sum() / unit, actions), 2)
        with torch.no_grad():
            # The first step's return holds each later one, times these weights.
            slopes = gradients / (compute_survival(ROLLOUT_TRACE_DECAY * discounts)[..., None] + 1e-6)
            slopes, visited = slopes.nan_to_num(0, 0, 0), torch.stack(states[:-1], 2)
            weights = compute_survival(discounts / max(model.scales["gamma"][0], EPSILON))
            self._measure_plan(visited, torch.stack(actions, 2), slopes)
        losses = planner.compute_losses(visited, slopes, self._averages["slope"][0] + EPSILON)
        self._optimizers["planner"].minimize(
            (weights * losses).mean(), min(self.update_count / WARM_UP_UPDATES, self._rate_factor)
        )
        return tuple(tensor[:, :, 1:].flatten(1, 2) for tensor in (visited, returns.detach(), weights))

    def _measure_plan(self, states: torch.Tensor, actions: torch.Tensor, slopes: torch.Tensor) -> None:
        """Follow the typical slope, and widen or narrow the reach with the corrections that are planned."""
        if isinstance(self.planner, CorrectionPlanner):
            slopes = slopes * self.model.tensors.reach
            squares = (actions - self.model.get_source_actions(states))[:, :, 1:].square().mean((0, 1, 2)).cpu().numpy()
            self._averages["squared_corrections"] = self._average(self._averages["squared_corrections"], squares)
            self._refresh_reach()
        self._averages["slope"] = self._average(self._averages["slope"], float(slopes.norm(dim=-1).mean()))

    def _compute_real_targets(self) -> tuple[torch.Tensor, ...]:
        """States, λ-returns and weights from windows of real steps, which show what the model gets wrong."""
        model, buffer, gamma = self.model, self.reader.buffer, float(self.model.scales["gamma"][0])
        rows, is_valid = buffer.get_windows(buffer.sample(self.rng, WINDOW_COUNT), WINDOW_LENGTH)
        batch = self.reader.read(rows.ravel())
        states, actions, terminated = self._to_tensors(batch)
        planned, executed = model.estimate_action_values(states, self.planner.act(states), actions)
        # What the plan would have gained over the action that ran makes this a return of the plan.
        gains = (planned - executed).mean(0)
        model.set_scales({"typical_gain": self._average(model.scales["typical_gain"], float(gains.abs().mean()))})
        rewards = batch.rewards - model.scales["reward"][0] + batch.terminated * gamma * model.termination_value
        next_values = model.estimate_values(model.to_tensor(model.standardize(batch.next_states)))
        trace_decays = model.to_tensor(WINDOW_TRACE_DECAY * np.pad(is_valid[:, 1:], ((0, 0), (0, 1))))
        returns = compute_lambda_returns(
            (model.to_tensor(rewards) + gains).reshape(rows.shape),
            (gamma - gamma * terminated).reshape(rows.shape),
            next_values.reshape(MEMBER_COUNT, *rows.shape),
            trace_decays,
        )
        weights = model.to_tensor(is_valid.ravel()).expand(MEMBER_COUNT, -1)
        return states.expand(MEMBER_COUNT, -1, -1), returns.flatten(1), weights

    def _update_value(self, states: torch.Tensor, returns: torch.Tensor, weights: torch.Tensor) -> None:
        model, optimizer, values = self.model, self._optimizers["value"], returns.cpu().numpy().astype(np.float64)
        old_mean, old_deviation = model.scales["value"]
        mean = float(self._average(old_mean, values.mean()))
        deviation = max(float(self._average(old_deviation**2, np.square(values - mean).mean())) ** 0.5, EPSILON)
        for network in (self._trained_value, model.value):
            network.restandardize((old_mean, old_deviation), (mean, deviation))
        targets = (returns - mean) / deviation
        order = torch.as_tensor(self.rng.permutation(states.shape[1]), device=model.device)
        for rows in order.chunk(STEPS_PER_UPDATE):
            errors = self._trained_value.evaluate(states[:, rows])[..., 0] - targets[:, rows]
            offset = (weights[:, rows] * errors.detach()).sum() / weights[:, rows].sum()
            mean -= LEVEL_GAIN * deviation * float(offset)
            optimizer.minimize((weights[:, rows] * (errors - offset).square()).mean(), self._rate_factor)
            optimizer.update_average(self._averaged_value, VALUE_AVERAGING)
        model.set_scales({"value": np.array([mean, deviation])})

    def get_state(self) -> Weights:
        """Everything that `set_state` needs, as plain arrays."""
        state = add_prefix("model", self.model.read()) | add_prefix("averages", self._averages)
        state |= add_prefix("planner", read_weights(self.planner.network)) | add_prefix(
            "value", read_weights(self._trained_value)
        )
        for name, optimizer in self._optimizers.items():
            state |= add_prefix(f"{name}_optimizer", optimizer.get_state())
        return state | {"counts": np.array([self.update_count, self._scaled_at])}

    def set_state(self, state: Weights) -> None:
        """Continue from a saved state."""
        self.model.write(select_prefix("model", state))
        write_weights(self.planner.network, select_prefix("planner", state))
        write_weights(self._trained_value, select_prefix("value", state))
        for name, optimizer in self._optimizers.items():
            optimizer.set_state(select_prefix(f"{name}_optimizer", state))
        self._averages = select_prefix("averages", state)
        self.update_count, self._scaled_at = state["counts"].tolist()
