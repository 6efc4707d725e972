"""Updates outside ``learn``, masks, extra columns, and the manual's recipe for a new head."""

import copy
import io
import pickle
from dataclasses import dataclass

import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from hypothesis import given
from hypothesis import strategies as st
from stable_baselines3.common.callbacks import CallbackList
from toys import ENGINES, VECTOR, Each, NoiseEnv, scripted, small, weights

from sb3_double_dueling import CompactReplayBuffer, DoubleDQN, DuelingDoubleDQN
from sb3_double_dueling.actions import DiscreteActions
from sb3_double_dueling.learning_rule import HEADS, Head, td_target


@pytest.mark.parametrize("engine", ENGINES)
def test_train_alone_finds_the_true_values_without_an_env(engine):
    options = {"gamma": 0.5, "learning_rate": 2e-3, "target_update_interval": 200, "engine": engine}
    small(env=NoiseEnv(spaces.Discrete(3), spaces.Discrete(1)), **options).save(file := io.BytesIO())
    model = DoubleDQN.load(file)
    for state in range(3):  # a chain that pays 1 at its end
        model.replay_buffer.add([state], [min(state + 1, 2)], [0], [state == 2], [state == 2], [{}])
    model.train(400)
    assert model.env is None and model._n_updates == 400 and model.engine.name == engine
    np.testing.assert_allclose(model.predict_q(np.arange(3))[:, 0], [0.25, 0.5, 1], atol=0.01)


@pytest.mark.parametrize(
    ("options", "period"),
    [({}, 5), ({"train_freq": 2, "gradient_steps": 3}, 30), ({"gradient_steps": -1}, 20), ({"train_freq": 99}, 1)],
)
@pytest.mark.filterwarnings("ignore:With tau=1")
def test_train_alone_moves_the_target_as_often_as_learn_does(options, period):
    model, copied_at = small(**options).learn(40), []
    for _ in range(60):
        model.train(1, 8)
        if np.array_equal(model.q_net.parameters_to_vector(), model.q_net_target.parameters_to_vector()):
            copied_at.append(model._n_updates)
    assert set(np.diff(copied_at)) == {period}


def test_env_steps_alone_move_the_target_in_learn_and_in_a_loop_of_ones_own():
    extra = small(target_update_interval=100)
    before = extra.q_net_target.parameters_to_vector()
    extra.learn(40, Each(lambda model: model.train(30 * (model.num_timesteps > 1), 8)))
    assert extra._n_updates > 100 and np.array_equal(extra.q_net_target.parameters_to_vector(), before)

    own = small(learning_starts=0)
    _, callback = own._setup_learn(80, CallbackList([]))
    while own.num_timesteps < 80:
        own.collect_rollouts(own.env, callback, own.train_freq, own.replay_buffer)
        own.train(1, 8)
    assert np.array_equal(weights(own), weights(small(learning_starts=0).learn(80)))


@given(st.integers(0, 2**32), st.integers(1, 5), st.sampled_from([0, 0.5, 1]))
def test_no_choice_breaks_a_mask(seed, count, epsilon):
    stream, actions = np.random.default_rng(seed), DiscreteActions(spaces.Discrete(4))
    q, mask = stream.normal(size=(count, 4)), stream.random((count, 4)) < 0.4
    mask[range(count), stream.integers(4, size=count)] = True
    chosen = actions.epsilon_greedy(lambda: actions.greedy(q, mask), epsilon, count, stream, mask)
    assert mask[range(count), chosen].all()
    best = [max(row[legal]) for row, legal in zip(q, mask, strict=True)]
    for convert in (np.asarray, th.as_tensor):
        assert td_target(0, 1, selector=convert(q), evaluator=convert(q), mask=convert(mask)).tolist() == best


def test_extra_columns_are_read_at_the_right_end_of_a_window():
    buffer = CompactReplayBuffer(20, VECTOR, spaces.Discrete(9), "cpu", n_steps=3)
    for step in range(6):
        extras = {"age": np.array([step]), "next_ages": np.array([[step + 1] * 2])}
        buffer.add(np.full(5, step), np.full(5, step + 1), step, 0, step == 3, [{}], extras)
    with pytest.raises(ValueError, match="holds the columns"):
        buffer.add(np.zeros(5), np.zeros(5), 0, 0, False, [{}])
    batch = pickle.loads(pickle.dumps(buffer)).draw(np.arange(6) / 6 + 0.01, None, 1)[0]
    assert batch.extras["age"].tolist() == batch.actions.tolist() == [0, 1, 2, 3, 4, 5]
    assert batch.extras["next_ages"][:, 1].tolist() == batch.next_observations[:, 0].tolist() == [3, 4, 4, 4, 6, 6]


@dataclass(frozen=True)
class EnsembleHead(Head):
    """Several estimates of each Q-value, each with its own target."""

    n_members: int = 2

    @property
    def shape(self):
        return (self.n_members,)

    def q_values(self, outputs):
        return outputs.mean(-1)

    def backup(self, rewards, discounts, next_outputs):
        return rewards[:, None] + discounts[:, None] * next_outputs

    def learn(self, outputs, targets, loss):
        losses, gradient = loss(outputs - targets)
        return losses.sum(1), gradient, (outputs - targets).mean(1)


@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize("variant", [DoubleDQN, DuelingDoubleDQN])
def test_a_new_head_is_a_class_and_a_line(variant, engine, monkeypatch):
    monkeypatch.setitem(HEADS, "ensemble", EnsembleHead)
    model = scripted(variant, head="ensemble", n_members=4, engine=engine, loss="mse", max_grad_norm=None)
    online, target = copy.deepcopy(model.q_net), model.q_net_target
    states, actions, following, dones, rewards, _ = copy.deepcopy(model.replay_buffer).sample(16)
    following = target.outputs(following)[range(16), online(following).argmax(1)].detach()
    errors = online.outputs(states)[range(16), actions[:, 0]] - (rewards + 0.99 * (1 - dones) * following)
    errors.square().sum(1).mean().backward()
    model.train(1, 16)
    for ours, expected in zip(model.q_net.parameters(), online.parameters(), strict=True):
        th.testing.assert_close(ours.grad, expected.grad, atol=1e-5, rtol=1e-4)

    model = small(variant, head="ensemble", n_members=4, engine=engine, prioritized_replay=True).learn(40)
    model.save(file := io.BytesIO())
    expected = model.q_net.outputs(states).mean(2).detach()
    np.testing.assert_allclose(variant.load(file).predict_q(states.numpy()), expected, atol=1e-5)
    with pytest.raises(ValueError, match="n_members=4"):
        variant.load(file, n_members=3)
