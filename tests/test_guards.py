"""Bad options, bad numbers and runs that cannot fit."""

import warnings

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from stable_baselines3.common.buffers import ReplayBuffer
from stable_baselines3.common.vec_env import DummyVecEnv, VecNormalize
from toys import DICT, ENGINES, IMAGE, VECTOR, Each, NoiseEnv, small, weights

from sb3_double_dueling import DivergenceError, DoubleDQN, DuelingDoubleDQN, VanillaDQN
from sb3_double_dueling.replay import memory

BAD_OPTIONS = [
    ("gamma", 1.5),
    ("gamma", float("nan")),
    ("gamma", "0.9"),
    ("batch_size", 0),
    ("batch_size", 2.5),
    ("batch_size", 1e9),
    ("n_steps", 1e8),
    ("n_steps", 0),
    ("loss", "l3"),
    ("tau", -1),
    ("buffer_size", None),
    ("learning_rate", -1e-3),
    ("learning_rate", "1e-4"),
    ("train_freq", 0),
    ("train_freq", (1, "day")),
    ("gradient_steps", -2),
    ("target_update_interval", 0),
    ("exploration_final_eps", 2),
    ("exploration_fraction", -0.1),
    ("exploration_decay", 0),
    ("max_grad_norm", 0),
    ("precision", "fp16"),
    ("engine", "fast"),
    ("head", "two"),
    ("use_masking", "yes"),
    ("prioritized_replay", "no"),
    ("prioritized_replay_beta", 2),
    ("policy_kwargs", {"net_arch": [64, 0]}),
    ("replay_buffer_kwargs", {"n_steps": 3}),
]


@pytest.mark.parametrize(("name", "value"), BAD_OPTIONS)
def test_a_bad_option_is_named_at_once(name, value, tmp_path):
    with pytest.raises(ValueError, match=name):
        small(**{name: value})
    if name != "policy_kwargs":
        small().save(tmp_path / "model")
        with pytest.raises(ValueError, match=name):
            DoubleDQN.load(tmp_path / "model", **{name: value})


def test_whole_floats_and_numpy_numbers_are_accepted():
    options = {
        "buffer_size": 5e2,
        "batch_size": np.int32(8),
        "train_freq": 4.0,
        "learning_rate": np.float32(2**-10),
    }
    assert np.array_equal(weights(small(**options).learn(4e1)), weights(small(learning_rate=2**-10).learn(40)))


def test_a_misspelt_argument_is_named(tmp_path):
    small().save(tmp_path / "model")
    for attempt in (lambda: small(gama=0.9), lambda: DoubleDQN.load(tmp_path / "model", gama=0.9)):
        with pytest.raises(TypeError, match=r"`gama`. Did you mean `gamma`"):
            attempt()
    assert DoubleDQN.load(tmp_path / "model", exploration_rate=0.25).exploration_rate == 0.25


class Spoilt(gym.Wrapper):
    """Returns one bad number, at its 20th step."""

    def __init__(self, env, where, value):
        super().__init__(env)
        self.where, self.value, self.steps = where, value, 0

    def step(self, action):
        observation, reward, *_ = self.env.step(action)
        self.steps += 1
        bad = self.steps == 20
        if bad and self.where != "reward":
            (observation["vector"] if isinstance(observation, dict) else observation)[2] = self.value
        reward = self.value if bad and self.where == "reward" else reward
        return observation, reward, bad and self.where == "final observation", False, {}


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("value", [np.nan, -np.inf])
@pytest.mark.parametrize(
    ("where", "space", "normalized"),
    [
        ("reward", VECTOR, False),
        ("reward", VECTOR, True),
        ("observation", spaces.Box(-1, 1, (50,)), False),
        ("observation", VECTOR, True),
        ("observation", DICT, False),
        ("final observation", VECTOR, False),
    ],
)
def test_a_bad_number_from_an_env_is_named_and_spoils_nothing(where, space, normalized, value):
    env = DummyVecEnv([lambda: NoiseEnv(space), lambda: Spoilt(NoiseEnv(space), where, value)])
    model = small(env=VecNormalize(env) if normalized else env)
    with pytest.raises(ValueError, match=f"Env 1 returned {value} as its {where}.* at step 40"):
        model.learn(100)
    assert model.replay_buffer.size() == 19 and np.isfinite(weights(model)).all()
    if normalized:
        assert np.isfinite(model.env.obs_rms.var).all() and np.isfinite(model.env.ret_rms.var)
    assert np.isfinite(weights(model.learn(100, reset_num_timesteps=False))).all()


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("engine", ENGINES)
def test_divergence_is_an_error_and_replaces_no_good_file(engine, tmp_path):
    model = small(engine=engine, learning_rate=1e12, loss="mse", max_grad_norm=None)
    with pytest.raises(DivergenceError, match="diverged"):
        model.learn(500, Each(lambda model: model.save(tmp_path / "model")))
    assert np.isfinite(weights(DoubleDQN.load(tmp_path / "model"))).all()
    next(model.q_net.parameters()).data[0] = np.nan
    with pytest.raises(DivergenceError, match="not saved"):
        model.save(tmp_path / "model")


@pytest.mark.parametrize(
    ("variant", "options", "warns"),
    [
        (DoubleDQN, {"target_update_interval": 4}, True),
        (DuelingDoubleDQN, {"target_update_interval": 1, "train_freq": 1, "gradient_steps": -1}, True),
        (DoubleDQN, {"target_update_interval": 5}, False),
        (DoubleDQN, {"target_update_interval": 4, "tau": 0.5}, False),
        (DoubleDQN, {"target_update_interval": 4, "gradient_steps": 2}, False),
    ],
)
def test_a_warning_says_when_double_equals_vanilla(variant, options, warns):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        double = small(variant, learning_rate=0.01, **options).learn(200)
    assert any("equals vanilla" in str(warning.message) for warning in caught) == warns
    single = small(variant.__mro__[1] if variant.dueling else VanillaDQN, learning_rate=0.01, **options).learn(200)
    assert np.array_equal(weights(double), weights(single)) or not warns


@pytest.mark.parametrize(("buffer_class", "size"), [(None, "0.2"), (ReplayBuffer, "0.9")])
def test_a_replay_that_would_outgrow_memory_is_refused_at_the_start(buffer_class, size, monkeypatch):
    monkeypatch.setattr(memory, "available_memory", lambda: 10**8)
    model = small(env=NoiseEnv(IMAGE), buffer_size=10**5, replay_buffer_class=buffer_class)
    with pytest.raises(MemoryError, match=f"need {size} GB for 100,000 transitions"):
        model.learn(10**6)
    assert model.num_timesteps == 0 and model.learn(8).num_timesteps == 8


def test_frames_that_are_never_shared_are_found_out_within_seconds(monkeypatch):
    monkeypatch.setattr(memory, "available_memory", lambda: 3 * 10**8)
    model = small(env=NoiseEnv(IMAGE), buffer_size=10**5, learning_starts=10**5)
    with pytest.raises(MemoryError, match=r"need 0.5 GB"):
        model.learn(10**6)
    assert model.num_timesteps == 1000


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_a_bad_first_observation_spoils_no_statistics():
    env = NoiseEnv()
    model = small(env=VecNormalize(DummyVecEnv([lambda: env]))).learn(20)
    env.observe = lambda: np.full(5, np.nan)
    with pytest.raises(ValueError, match="Env 0 returned nan as its observation"):
        model.learn(20)
    del env.observe
    assert np.isfinite(weights(model.learn(20, reset_num_timesteps=False))).all()


class SpoilsObservations(DoubleDQN):
    def _store_transition(self, replay_buffer, action, new_obs, reward, dones, infos):
        new_obs[0, 0] = np.nan if self.num_timesteps == 15 else 0
        super()._store_transition(replay_buffer, action, new_obs, reward, dones, infos)


def spoil_the_reward(variables, _):
    variables["rewards"][0] = np.inf if variables["model"].num_timesteps == 15 else 0
    return True


@pytest.mark.parametrize(
    ("variant", "hook", "message"),
    [
        (SpoilsObservations, None, "next observation of env 0 holds nan"),
        (DoubleDQN, spoil_the_reward, "reward of env 0 holds inf"),
        (
            DoubleDQN,
            Each(lambda m: m.num_timesteps != 14 or setattr(m, "_sample_action", lambda *_: ([0], np.array([-1])))),
            "action -1",
        ),
    ],
)
def test_what_a_users_hook_makes_of_a_step_is_checked(variant, hook, message):
    model = small(variant)
    with pytest.raises(ValueError, match=message):
        model.learn(40, hook)
    assert model.replay_buffer.size() == 14


@pytest.mark.parametrize("space", [spaces.Tuple([VECTOR]), spaces.Dict(mission=spaces.Text(9), view=VECTOR)])
def test_observations_without_a_shape_are_refused_with_advice(space):
    with pytest.raises(NotImplementedError, match="flatten_if_needed"):
        DoubleDQN("MultiInputPolicy", NoiseEnv(space))
