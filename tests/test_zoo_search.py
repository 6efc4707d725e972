"""What `--optimize` tries."""

import warnings

import optuna
import pytest
from rl_zoo3.hyperparams_opt import HYPERPARAMS_CONVERTER, HYPERPARAMS_SAMPLER
from stable_baselines3.common.env_util import make_vec_env

from sb3_double_dueling import DoubleDQN, register


def trials(n_envs, n_trials, her=False):
    register()
    study = optuna.create_study(sampler=optuna.samplers.RandomSampler(0))
    arguments = {"using_her_replay_buffer": her, "her_kwargs": {}}
    for _ in range(n_trials):
        trial = study.ask()
        yield trial, HYPERPARAMS_SAMPLER["ddqn"](trial, 0, n_envs, arguments)


@pytest.mark.parametrize("n_envs", [1, 8])
def test_our_options_are_searched_and_double_is_never_void(n_envs):
    env, seen = make_vec_env("CartPole-v1", n_envs), set()
    for trial, params in trials(n_envs, 60):
        assert HYPERPARAMS_CONVERTER["ddqn"](trial.params) == params
        assert params["target_update_interval"] // n_envs > params["train_freq"]
        with warnings.catch_warnings():
            warnings.filterwarnings("error", ".*equals vanilla")
            model = DoubleDQN("MlpPolicy", env, **params)
        seen |= {(name, getattr(model, name)) for name in ("n_steps", "loss", "layer_norm", "prioritized_replay")}
    assert len(seen) == 4 + 2 + 2 + 2


def test_her_is_given_no_option_that_its_replay_lacks():
    assert not any({"n_steps", "prioritized_replay"} & set(params) for _, params in trials(1, 3, her=True))
