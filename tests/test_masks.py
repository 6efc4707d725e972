"""Action masks, from each place where envs keep them."""

import io
import warnings

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from sb3_contrib.common.maskable.callbacks import MaskableEvalCallback
from sb3_contrib.common.maskable.evaluation import evaluate_policy
from sb3_contrib.common.wrappers import ActionMasker
from stable_baselines3 import DQN
from stable_baselines3.common import evaluation
from stable_baselines3.common.buffers import DictReplayBuffer, ReplayBuffer
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.utils import LinearSchedule
from stable_baselines3.common.vec_env import DummyVecEnv, SubprocVecEnv, VecFrameStack, VecNormalize
from stable_baselines3.dqn.policies import MlpPolicy
from test_zoo_helpers import EARLY, replay, train
from toys import ENGINES, VARIANTS, small

from sb3_double_dueling import DoubleDQN, DuelingDoubleDQN, OverestimationCallback, VanillaDQN, load_checkpoint
from sb3_double_dueling import ResumeCheckpointCallback as Checkpoints
from sb3_double_dueling.envs.episodes import play_episodes

SOURCES = ["method", "info", "observation"]
MASKS = np.array([[1, 1, 0], [0, 1, 1], [1, 0, 0]], np.int8)
REWARDS = np.array([[-1, -2, 0], [0, -3, -1.5], [-2, 0, 0]])
GAMMA = 0.5


class Ring(gym.Env):
    """Three states in a ring. Legal actions cost, so an illegal one, which is never tried, looks best."""

    action_space = spaces.Discrete(3, start=5)

    def __init__(self, source="method", length=4, masks=MASKS):
        self.source, self.length, self.masks = source, length, masks
        self.observation_space = spaces.Box(0, 1, (3,))
        self.mask = np.zeros(masks.shape[1], masks.dtype)  # one array, as a careless env keeps it
        if source == "observation":
            parts = {"observation": self.observation_space, "action_mask": spaces.Box(0, 1, self.mask.shape, np.int8)}
            self.observation_space = spaces.Dict(parts)
        if source == "method":
            self.action_masks = lambda: self.mask

    def observe(self, state):
        self.state, self.mask[:] = state, self.masks[state]
        observation = np.eye(3, dtype=np.float32)[state]
        if self.source == "observation":
            return {"observation": observation, "action_mask": self.mask.copy()}, {}
        return observation, {"action_mask": self.mask} if self.source == "info" else {}

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.age = 0
        return self.observe(int(self.np_random.integers(3)))

    def step(self, action):
        assert self.masks[self.state, action - 5], "an illegal action"
        reward, self.age = REWARDS[self.state, action - 5], self.age + 1
        observation, info = self.observe((self.state + 1) % 3)
        return observation, reward, False, self.age >= self.length, info


gym.register("MaskedRing-v0", Ring)


def true_q():
    q = np.zeros((3, 3))
    for _ in range(50):
        q = REWARDS + GAMMA * np.roll(np.where(MASKS, q, -np.inf).max(1), -1)[:, None]
    return q[MASKS == 1]


def learned_q(model, source):
    return np.array([model.predict_q(Ring(source).observe(state)[0]) for state in range(3)])[MASKS == 1]


def converged(variant, env, **options):
    options = {"gamma": GAMMA, "learning_rate": LinearSchedule(0.01, 0, 1), "exploration_final_eps": 0.5} | options
    return small(variant, env, use_masking=True, gradient_steps=-1, batch_size=32, **options).learn(600)


@pytest.mark.parametrize(
    ("variant", "source", "engine", "options"),
    [
        *[(variant, "method", "dense", {}) for variant in VARIANTS],
        *[(DuelingDoubleDQN, source, "torch", {}) for source in ("method", "observation")],
        (DoubleDQN, "info", "dense", {"prioritized_replay": True}),
        (DoubleDQN, "observation", "dense", {"replay_buffer_class": DictReplayBuffer}),
    ],
)
def test_q_is_true_where_it_depends_on_the_next_mask(variant, source, engine, options):
    model = converged(variant, DummyVecEnv([lambda: Ring(source)] * 2), engine=engine, **options)
    np.testing.assert_allclose(learned_q(model, source), true_q(), atol=0.03)


class Opaque(DummyVecEnv):
    """A VecEnv whose envs cannot be reached before it resets them."""

    unwrapped = property(lambda self: type("Inner", (), {"reset_infos": self.reset_infos})())


@pytest.mark.parametrize("prioritized", [False, True])
def test_a_truncated_state_whose_mask_is_lost_teaches_nothing(prioritized):
    model = converged(VanillaDQN, Opaque([lambda: Ring(length=2)] * 2), prioritized_replay=prioritized)
    np.testing.assert_allclose(learned_q(model, "method"), true_q(), atol=0.03)


@pytest.mark.parametrize(
    ("source", "vec_env"),
    [(source, DummyVecEnv) for source in SOURCES[:2]]
    + [("method", Opaque), ("info", None)]
    + [pytest.param("method", lambda envs: SubprocVecEnv(envs, "fork"), marks=pytest.mark.posix)],
)
@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_window_has_the_masks_of_its_two_ends(source, vec_env):
    env = Ring(source) if vec_env is None else vec_env([lambda: Ring(source), lambda: Ring(source, 3)])
    model = small(env=env, use_masking=True, n_steps=3).learn(80).learn(40, reset_num_timesteps=False)
    batch = model.replay_buffer.draw(np.linspace(0, 0.999, 300), None, 1)[0]
    assert np.array_equal(batch.action_mask, MASKS[batch.observations.argmax(1)])
    assert np.array_equal(batch.next_action_mask, MASKS[batch.next_observations.argmax(1)])
    assert batch.discounts.all() and len(set(batch.discounts)) == 3
    model.env.close()


def test_a_truncated_state_with_no_move_left_keeps_its_reward_and_has_no_value():
    class RunsOut(Ring):
        def __init__(self):
            super().__init__("none")

        def action_masks(self):
            return ([self.mask] * 4)[self.age]

    batch = small(env=RunsOut(), use_masking=True).learn(40).replay_buffer.draw(np.arange(40) / 40 + 0.01, None, 1)[0]
    assert (batch.discounts == 0).tolist() == [False, False, False, True] * 10 and (batch.rewards < 0).all()


@pytest.mark.parametrize("engine", ENGINES)
def test_a_target_and_a_predict_of_ones_own_get_the_masks(engine):
    class Own(VanillaDQN):
        def compute_target(self, batch, networks):
            q = networks.target_q(batch.next_observations).masked_fill(~batch.next_action_mask, -1e9)
            return batch.rewards + batch.discounts * q.max(1).values

        def predict(self, *args, **kwargs):
            return super().predict(*args, **kwargs)

    own, plain = (small(cls, Ring(), use_masking=True, engine=engine).learn(60) for cls in (Own, VanillaDQN))
    np.testing.assert_allclose(learned_q(own, "method"), learned_q(plain, "method"), atol=1e-6)


def test_a_policy_that_picks_an_illegal_action_is_overruled():
    class Stubborn(MlpPolicy):
        def _predict(self, observation, deterministic=True):
            return super()._predict(observation) * 0 + 5

    model = DoubleDQN(Stubborn, Ring(), use_masking=True, learning_starts=0, exploration_initial_eps=0).learn(20)
    assert (model.predict(np.eye(3), action_masks=MASKS, deterministic=True)[0] == 5).tolist() == [True, False, True]


def test_taxi_takes_no_illegal_action():
    class Strict(gym.Wrapper):
        def step(self, action):
            assert self.unwrapped.action_mask(self.unwrapped.s)[action]
            return super().step(action)

    taxi = next(name for name in gym.registry if name.startswith("Taxi"))
    model = small(env=Strict(gym.make(taxi, max_episode_steps=20)), use_masking=True).learn(300)
    masked = ActionMasker(Strict(gym.make(taxi)), lambda env: env.unwrapped.action_mask(env.unwrapped.s))
    assert evaluate_policy(model, Monitor(masked), 1)[0] >= -200


@pytest.mark.parametrize("source", SOURCES)
def test_evaluations_and_diagnostics_obey_masks(source):
    model = converged(DoubleDQN, Ring(source))
    callbacks = [overestimation := OverestimationCallback(Ring(source, 30), 20, 2)]
    if source == "method":
        callbacks.append(MaskableEvalCallback(Monitor(Ring()), eval_freq=20, deterministic=False, verbose=0))
    model.learn(40, callbacks, reset_num_timesteps=False)
    assert abs(overestimation.history[-1].overestimation) < 0.05
    envs = [DummyVecEnv([lambda: Ring(source)] * 2)]
    options = {"epsilon": 0.5, "use_masking": source == "info" or None}
    assert len(play_episodes(model.predict_q, envs, 9, seed=0, **options)) == 9


def test_predict_takes_masks_as_people_write_them():
    model = small(env=Ring(), use_masking=True)
    model.exploration_rate = 0.5
    for mask in ([0, 1, 0], (False, True, False), np.array([[0.0, 1, 0]]), np.array([0, 1, 0], np.uint8)):
        assert {int(model.predict(np.zeros(3), action_masks=mask)[0]) for _ in range(10)} == {6}
    assert model.predict(np.eye(3), action_masks=np.eye(3))[0].tolist() == [5, 6, 7]


@pytest.mark.parametrize(
    ("mask", "message"),
    [
        (None, "needs `predict.*action_masks"),
        ([1, 1], "mask of length 3"),
        (np.ones((2, 3)), "mask of length 3"),
        ([0, 0, 0], "no legal action"),
        ([0, -np.inf, 0], "holds -inf"),
        ([0, 1, 2], "holds 2"),
    ],
)
def test_predict_names_a_bad_mask(mask, message):
    small(env=Ring(), use_masking=True).save(file := io.BytesIO())
    with pytest.raises(ValueError, match=message):
        DoubleDQN.load(file).predict(np.zeros(3), action_masks=mask)


@pytest.mark.parametrize("source", SOURCES)
@pytest.mark.parametrize(
    ("masks", "message"),
    [
        (np.ones((3, 6), np.int8), "mask of length 3"),
        (MASKS * np.int8([[1], [1], [0]]), "no legal action"),
        (MASKS + np.int8([0, 1, 0]), "holds 2"),
    ],
)
def test_a_bad_mask_from_an_env_is_named(source, masks, message):
    with pytest.raises(ValueError, match=f"action_mask.*{message}"):
        small(env=Ring(source, masks=masks), use_masking=True).learn(40)


def test_what_cannot_work_with_masks_is_refused():
    with pytest.raises(ValueError, match="gave none"):
        small(use_masking=True).learn(10)
    with pytest.raises(ValueError, match="ReplayBuffer has no room"):
        small(env=Ring(), use_masking=True, replay_buffer_class=ReplayBuffer)
    with pytest.raises(ValueError, match=r"norm_obs_keys=\['observation'\]"):
        small(env=VecNormalize(DummyVecEnv([lambda: Ring("observation")]))).learn(10)
    with pytest.raises(ValueError, match="MaskableEvalCallback"):
        evaluation.evaluate_policy(small(env=Ring(), use_masking=True), Monitor(Ring()))
    for first, message in ((False, "filled without masks"), (True, "holds masks")):
        model = small(env=Ring(masks=np.ones((3, 3), bool)), use_masking=first).learn(20)
        model.use_masking = not first
        with pytest.raises(ValueError, match=message):
            model.learn(20)
        model.replay_buffer.reset()
        assert model.learn(20).replay_buffer.size() == 20


def test_an_observed_mask_needs_no_option_and_may_be_stacked():
    model = small(env=VecFrameStack(DummyVecEnv([lambda: Ring("observation")]), 2)).learn(60)
    assert evaluation.evaluate_policy(model, model.env, 3, deterministic=False, warn=False)[0] < 0
    with pytest.raises(AssertionError, match="illegal"):
        small(env=Ring("observation"), use_masking=False).learn(60)


def test_a_model_that_learned_before_masks_goes_on_without():
    env = gym.wrappers.TransformAction(Ring("observation"), lambda action: action + 5, spaces.Discrete(3))
    DQN("MultiInputPolicy", env, buffer_size=1).save(file := io.BytesIO())
    assert not DoubleDQN.load(file).obeys_masks and DoubleDQN.load(file, use_masking=None).obeys_masks


@pytest.mark.parametrize(("use_masking", "n_warnings"), [(None, 1), (False, 0), (True, 0)])
def test_unused_masks_are_mentioned_once(use_masking, n_warnings):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        small(env=Ring(masks=np.ones((3, 3), bool)), use_masking=use_masking).learn(8).learn(8)
    assert [warning.filename for warning in caught if "leaves unused" in str(warning.message)] == [
        __file__
    ] * n_warnings


@pytest.mark.parametrize("source", SOURCES)
def test_a_checkpoint_keeps_the_masks(source, tmp_path):
    small(env=Ring(source), use_masking=True).learn(40, Checkpoints(20, tmp_path))
    model = load_checkpoint(tmp_path, Ring(source))
    assert model.learn(40, reset_num_timesteps=False).replay_buffer.size() == 80


@pytest.mark.parametrize(
    ("source", "settings"),
    [("method", ["normalize:True", "frame_stack:2"]), ("info", ["use_masking:True"]), ("observation", [])],
)
def test_the_zoo_trains_evaluates_and_replays_with_masks(source, settings, tmp_path):
    settings = [*EARLY, "n_envs:2", *settings] + (["normalize:dict(norm_obs=False)"] if source == "method" else [])
    options = ["-n", 96, "--eval-freq", 32, "--env-kwargs", f"source:'{source}'", "--hyperparams", *settings]
    run = train(tmp_path, *options, env="MaskedRing-v0")
    assert np.load(run / "evaluations.npz")["results"].shape == (3, 5)
    replay("enjoy", tmp_path, "--stochastic", env="MaskedRing-v0")
    assert DoubleDQN.load(run / "best_model.zip").obeys_masks
