"""What a script written for SB3's DQN relies on."""

import inspect
import io

import gymnasium as gym
import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from stable_baselines3 import DQN, HerReplayBuffer
from stable_baselines3.common.buffers import NStepReplayBuffer
from stable_baselines3.common.callbacks import BaseCallback, EvalCallback, StopTrainingOnMaxEpisodes
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.envs import BitFlippingEnv, SimpleMultiObsEnv
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env import VecFrameStack, VecNormalize
from stable_baselines3.dqn import MlpPolicy
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from toys import DICT, ENGINES, IMAGE, VARIANTS, VECTOR, CountingEnv, Each, NoiseEnv, small, weights

from sb3_double_dueling import DoubleDQN, DuelingDoubleDQN, VanillaDQN

CHANNELS_LAST = spaces.Box(0, 255, (36, 40, 3), np.uint8)


@pytest.mark.parametrize("variant", VARIANTS)
def test_defaults_are_dqns(variant):
    ours, stock = variant("MlpPolicy", "CartPole-v1"), DQN("MlpPolicy", "CartPole-v1")
    assert isinstance(ours, DQN)
    for name in set(inspect.signature(DQN).parameters) & set(vars(stock)) - {
        "policy",
        "env",
        "replay_buffer_class",
    }:
        assert getattr(ours, name) == getattr(stock, name)


@pytest.mark.parametrize("variant", [DoubleDQN, DuelingDoubleDQN])
@pytest.mark.parametrize(
    ("policy", "make_env"),
    [
        ("MlpPolicy", NoiseEnv),
        ("MlpPolicy", lambda: NoiseEnv(spaces.Discrete(4))),
        ("MlpPolicy", lambda: NoiseEnv(spaces.MultiDiscrete([2, 3]))),
        ("CnnPolicy", lambda: NoiseEnv(IMAGE)),
        ("CnnPolicy", lambda: NoiseEnv(CHANNELS_LAST)),
        ("MultiInputPolicy", lambda: NoiseEnv(DICT)),
        ("MultiInputPolicy", SimpleMultiObsEnv),
    ],
)
def test_trains_saves_and_predicts_as_its_policy_does(variant, policy, make_env):
    model = variant(policy, make_vec_env(make_env, 2), learning_starts=8, batch_size=4, buffer_size=99, n_steps=2)
    before, file = weights(model), io.BytesIO()
    model.learn(32).save(file)
    loaded = variant.load(file)
    assert not np.array_equal(before, weights(model)) and np.array_equal(weights(loaded), weights(model))
    for observation in (make_env().reset()[0], model.env.reset()):
        action, expected = (
            loaded.predict(observation, deterministic=True)[0],
            model.policy.predict(observation)[0],
        )
        assert action.shape == expected.shape == loaded.predict(observation)[0].shape
        assert np.array_equal(action, expected) and np.array_equal(loaded.predict_q(observation).argmax(-1), expected)


def test_float_images_under_vec_normalize():
    env = VecNormalize(make_vec_env(lambda: NoiseEnv(IMAGE)))
    model = small(DuelingDoubleDQN, env, policy_kwargs={"normalize_images": False}).learn(20)
    assert model._n_updates == 3


def test_her_solves_bit_flipping():
    env = BitFlippingEnv(4, max_steps=4)
    options = {
        "learning_rate": 2e-3,
        "target_update_interval": 100,
        "gamma": 0.9,
        "train_freq": 2,
        "batch_size": 64,
    }
    model = small(env=env, replay_buffer_class=HerReplayBuffer, buffer_size=3000, **options).learn(2000)
    assert model.engine.name == "dense" and np.mean(model.ep_success_buffer) > 0.8
    file = io.BytesIO()
    model.save_replay_buffer(file)
    file.seek(0)
    model.load_replay_buffer(file)
    assert model.learn(20, reset_num_timesteps=False).replay_buffer.size() == 2020


@pytest.mark.parametrize(
    "options",
    [{"train_freq": 3}, {"train_freq": (2, "episode"), "gradient_steps": -1}, {"gradient_steps": 0}],
)
def test_callbacks_see_the_same_events_and_variables_as_under_sb3(options):
    class Witness(BaseCallback):
        def __init__(self):
            super().__init__()
            self.events, self.names = [], set()

        def _on_step(self):
            model = self.model
            self.events.append(
                (
                    model.num_timesteps,
                    model._n_updates,
                    model._n_calls,
                    model.replay_buffer.size(),
                    model._episode_num,
                )
            )
            self.events.append(model.exploration_rate if model.num_timesteps > 1 else "SB3 starts at 0")
            self.names |= set(self.locals)
            return True

        def _on_rollout_start(self):
            self.events.append("start")

        def _on_rollout_end(self):
            self.events.append("end")

    ours, stock = Witness(), Witness()
    for algorithm, witness in ((VanillaDQN, ours), (DQN, stock)):
        small(algorithm, CountingEnv(5), exploration_fraction=0.5, **options).learn(60, witness)
    assert ours.events == stock.events
    assert stock.names - ours.names <= {"idx", "done", "rollout", "gradient_steps"}


def test_tensorboard_and_the_progress_bar(tmp_path):
    small(tensorboard_log=str(tmp_path)).learn(100, progress_bar=True, log_interval=1).logger.close()
    tags = EventAccumulator(str(tmp_path / "DoubleDQN_1")).Reload().Tags()["scalars"]
    names = ["mean_target_q", "mean_q", "td_error", "loss", "learning_rate"]
    assert {*(f"train/{name}" for name in names), "rollout/exploration_rate", "time/fps"} <= set(tags)


@pytest.mark.parametrize("options", [{"learning_rate": 0}, {"gradient_steps": 0}])
def test_zero_means_no_learning(options):
    model = small(tau=0, **options)
    before = weights(model)
    assert np.array_equal(weights(model.learn(50)), before)


def test_an_unsupported_action_space_raises_sb3s_error():
    with pytest.raises(AssertionError, match=r"only supports.*SAC.*DiscretizeAction"):
        DoubleDQN("MlpPolicy", "Pendulum-v1")


def test_the_gym_reset_tuple_gets_sb3s_explanation():
    with pytest.raises(ValueError, match="mixing Gym API"):
        small().predict(NoiseEnv().reset())


def test_a_policy_or_a_predict_that_masks_actions_is_obeyed():
    class AlwaysTwo(MlpPolicy):
        def _predict(self, obs, deterministic=True):
            return th.full((len(obs),), 2)

    class NeverZero(DoubleDQN):
        def predict(self, *args, **kwargs):
            return super().predict(*args, **kwargs)[0].clip(1), None

    first, second = NoiseEnv(), NoiseEnv()
    DoubleDQN(AlwaysTwo, first, learning_starts=0, exploration_initial_eps=0, exploration_final_eps=0).learn(20)
    small(NeverZero, second, learning_starts=0, exploration_final_eps=1).learn(40)
    assert (set(first.actions), set(second.actions)) == ({2}, {1, 2})


@pytest.mark.parametrize("variant", [DoubleDQN, DuelingDoubleDQN])
@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize(
    "space",
    [VECTOR, spaces.Discrete(3, start=-1), spaces.Dict({"a": spaces.MultiDiscrete([2, 3], start=[4, -2])})],
)
def test_discrete_spaces_may_start_anywhere(variant, engine, space):
    env = NoiseEnv(space, spaces.Discrete(3, start=1))
    model = small(variant, env, engine=engine, exploration_final_eps=0.5)
    model.learn(80)
    assert set(env.actions) == {1, 2, 3}
    observation = space.sample()
    assert model.predict(observation, deterministic=True)[0] == model.policy.predict(observation)[0]


def test_each_env_explores_on_its_own():
    env = make_vec_env(lambda: NoiseEnv(action_space=spaces.Discrete(200)), 16)
    model = small(env=env, learning_starts=0, learning_rate=0, exploration_initial_eps=0.5, exploration_final_eps=0.5)
    model.q_net.q_net[-1].bias.data[0] = 100
    model.learn(16 * 100)
    in_training = np.array(env.get_attr("actions")).T
    in_prediction = np.array([model.predict(np.zeros((16, 5)))[0] for _ in range(100)])
    for actions in (in_training, in_prediction):
        n_exploring = (actions != 0).sum(1)
        assert n_exploring.mean() == pytest.approx(8, abs=0.6) and n_exploring.std() == pytest.approx(2, abs=0.5)


def test_exploration_decays_by_episode():
    rates = []
    model = small(env=CountingEnv(4), exploration_decay=0.5, exploration_final_eps=0.1)
    model.learn(24, Each(lambda model: rates.append(model.exploration_rate)))
    assert rates == [rate for rate in (1, 0.5, 0.25, 0.125, 0.1, 0.1) for _ in range(4)]


def test_changes_to_the_exploration_settings_take_effect():
    model = small().learn(40)
    model.exploration_final_eps = 0.5
    assert model.learn(40).exploration_rate == 0.5
    model.exploration_schedule = lambda progress_remaining: 0.3 + progress_remaining
    assert model.learn(40).exploration_rate == 0.3


@pytest.mark.parametrize("options", [{}, {"prioritized_replay": True}, {"replay_buffer_class": HerReplayBuffer}])
def test_diagnostics_do_not_change_what_is_learned(options):
    def train(callback, seed=0):
        env = BitFlippingEnv(4, max_steps=4)
        return weights(small(env=env, seed=seed, exploration_final_eps=0.5, **options).learn(100, callback))

    def peek(model):
        if model.num_timesteps > 10:
            model.replay_buffer.sample(5)
        model.action_space.sample()

    evaluation = EvalCallback(Monitor(BitFlippingEnv(4)), eval_freq=20, deterministic=False, verbose=0)
    assert np.array_equal(train(None), train([Each(peek), evaluation]))
    assert not np.array_equal(train(None), train(None, seed=1))


def interrupt(model):
    if model.num_timesteps == 5:
        raise KeyboardInterrupt


@pytest.mark.parametrize("reset_num_timesteps", [False, True])
@pytest.mark.parametrize("ending", ["budget", "stop", "interrupt", "set_env", "VecEnv used", "env used"])
def test_no_transition_or_window_spans_a_break(ending, reset_num_timesteps):
    env = gym.wrappers.TimeLimit(CountingEnv(), 99) if ending == "env used" else CountingEnv()
    model = small(env=env, n_steps=3, gamma=1, learning_starts=99)
    try:
        model.learn(8, Each({"stop": lambda m: m.num_timesteps < 5, "interrupt": interrupt}.get(ending, bool)))
    except KeyboardInterrupt:
        assert ending == "interrupt"
    if ending == "set_env":
        model.set_env(CountingEnv())
    elif ending == "VecEnv used":
        model.env.step(np.zeros(1, int))
    elif ending == "env used":
        env.reset()
    samples = model.learn(8, reset_num_timesteps=reset_num_timesteps).replay_buffer.sample(300)
    assert th.equal(samples.next_observations - samples.observations, samples.rewards)
    assert samples.rewards.max() == 3 and not samples.dones.any()


def test_a_window_ends_at_a_reset_that_looks_like_a_step():
    model = small(env=NoiseEnv(spaces.Discrete(1), length=99), n_steps=3, learning_starts=99).learn(4).learn(4)
    assert model.replay_buffer.continues[:8, 0].tolist() == [True, True, True, False] * 2


def test_optimize_memory_usage_handles_timeouts():
    model = small(env=CountingEnv(5), optimize_memory_usage=True).learn(12).learn(12)
    samples = model.replay_buffer.sample(300)
    assert not samples.dones.any() and th.equal(samples.next_observations, samples.observations + 1)


def test_an_env_that_reuses_its_observation_array_is_stored_right():
    env = make_vec_env(CountingEnv)
    env._obs_from_buf = lambda: env.buf_obs[None]
    samples = small(env=env).learn(12).replay_buffer.sample(100)
    assert th.equal(samples.next_observations, samples.observations + 1)


def test_frame_stack_around_vec_normalize_works_or_names_the_order():
    def stacked(**options):
        return VecFrameStack(VecNormalize(make_vec_env(NoiseEnv), **options), 2)

    assert small(env=stacked(norm_obs=False)).learn(40).replay_buffer.observations.shape[-1] == 10
    with pytest.raises(ValueError, match=r"VecNormalize\(VecFrameStack"):
        small(env=stacked()).learn(40)


def test_stopping_after_some_episodes():
    assert small(env=gym.make("CartPole-v1")).learn(10**5, StopTrainingOnMaxEpisodes(3))._episode_num == 3


def test_a_linear_learning_rate_never_turns_negative():
    model = small(learning_rate=lambda progress_remaining: 1e-3 * progress_remaining, train_freq=64).learn(100)
    assert model.policy.optimizer.param_groups[0]["lr"] == 0


@pytest.mark.skipif(not th.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("space", [VECTOR, IMAGE, DICT])
def test_cuda_learns_what_the_cpu_learns(space):
    options = {"prioritized_replay": True, "learning_starts": 30, "exploration_final_eps": 1}
    cpu, cuda = (small(DuelingDoubleDQN, NoiseEnv(space), device=d, **options).learn(40) for d in ("cpu", "cuda"))
    np.testing.assert_allclose(cuda.update_statistics, cpu.update_statistics, atol=0.02)


def test_sb3s_own_buffers_end_their_trajectories_at_a_reset():
    her = small(env=BitFlippingEnv(10, max_steps=10), replay_buffer_class=HerReplayBuffer, learning_starts=99)
    assert her.learn(8).learn(20).replay_buffer.ep_length[:18, 0].tolist() == [8] * 8 + [10] * 10
    options = {"replay_buffer_class": NStepReplayBuffer, "replay_buffer_kwargs": {"n_steps": 3, "gamma": 1}}
    samples = small(env=CountingEnv(), **options).learn(8).learn(8).replay_buffer.sample(300)
    assert th.equal(samples.next_observations - samples.observations, samples.rewards) and not samples.dones.any()


def test_a_final_observation_that_vec_normalize_clips_is_stored_as_it_was():
    env = VecNormalize(make_vec_env(lambda: CountingEnv(5)), clip_obs=0.1)
    assert small(env=env).learn(12).replay_buffer.next_observations[:10].ravel().tolist() == [1, 2, 3, 4, 5] * 2


@pytest.mark.parametrize("engine", ENGINES)
def test_predict_takes_float_images_and_reversed_views(engine):
    model = small(env=NoiseEnv(IMAGE), engine=engine)
    for image in (np.random.default_rng(0).normal(0, 99, IMAGE.shape)[::-1], IMAGE.sample()[::-1]):
        expected = model.q_net(th.tensor(image.copy())[None])[0].detach()
        np.testing.assert_allclose(model.predict_q(image), expected, atol=1e-6)


def test_a_predict_that_a_callback_puts_in_is_used():
    env = NoiseEnv()
    always_two = Each(lambda model: setattr(model, "predict", lambda *_, **__: (np.array([2]), None)))
    small(env=env, learning_starts=0).learn(20, always_two)
    assert set(env.actions[1:]) == {2}


def test_sb3s_hooks_take_effect_when_overridden():
    class Hooked(DoubleDQN):
        n_steps_seen = 0

        def _sample_action(self, *args):
            return np.array([1]), np.array([2])

        def _store_transition(self, buffer, action, observation, reward, *rest):
            super()._store_transition(buffer, action, observation, reward + 100, *rest)

        def _on_step(self):  # without SB3's copy of the target network
            self.n_steps_seen += 1

    env = NoiseEnv()
    model = small(Hooked, env, target_update_interval=8)
    target = model.q_net_target.parameters_to_vector()
    samples = model.learn(40).replay_buffer.sample(100)
    assert (set(env.actions), samples.actions.unique().tolist(), model.n_steps_seen) == ({1}, [2], 40)
    assert samples.rewards.min() > 90 and np.array_equal(model.q_net_target.parameters_to_vector(), target)


def test_an_epsilon_that_on_step_sets_outlasts_the_end_of_an_episode():
    class Greedy(DoubleDQN):
        def _on_step(self):
            super()._on_step()
            self.exploration_rate = 0.0

    rates = []
    small(Greedy).learn(40, Each(lambda model: rates.append(model.exploration_rate)))
    assert set(rates[1:]) == {0}
