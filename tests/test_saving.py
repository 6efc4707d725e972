"""Saving, loading and going on."""

import pickle
import subprocess
import sys
import warnings

import numpy as np
import pytest
from stable_baselines3 import A2C, DQN
from stable_baselines3.common.env_util import make_vec_env
from toys import CountingEnv, Each, NoiseEnv, small, weights

from sb3_double_dueling import CompactReplayBuffer, DoubleDQN, DuelingDoubleDQN, DuelingDQN, VanillaDQN


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model"


@pytest.mark.parametrize("options", [{}, {"prioritized_replay": True, "n_steps": 3}, {"exploration_decay": 0.9}])
def test_a_saved_run_goes_on_exactly_as_an_unbroken_one(options, path):
    def begin():
        schedules = {"learning_rate": lambda remaining: 1e-2 * remaining, "exploration_fraction": 0.8}
        return small(DuelingDoubleDQN, CountingEnv(8), train_freq=8, **schedules, **options)

    def stop_after_update(model):
        if model._n_updates == 10 and model.num_timesteps == 88:
            model.save(path)
            model.save_replay_buffer(path.with_name("replay"))

    class AtRolloutStart(Each):
        def _on_step(self):
            return True

        def _on_rollout_start(self):
            self.function(self.model)

    unbroken = begin().learn(200, AtRolloutStart(stop_after_update))
    continued = DuelingDoubleDQN.load(path, CountingEnv(8))
    continued.load_replay_buffer(path.with_name("replay"))
    continued.learn(200 - 88, reset_num_timesteps=False)
    assert np.array_equal(weights(continued), weights(unbroken))
    assert continued.cumulative_reward == unbroken.cumulative_reward == 200


@pytest.mark.parametrize("saver", [DoubleDQN, DQN])
def test_epsilon_goes_on_and_the_replay_refills_with_the_loaded_policy(saver, path):
    model = small(saver, learning_starts=60, exploration_final_eps=0.05).learn(100)
    model.q_net.q_net[-1].bias.data[1] = 100
    model.save(path)
    env, seen = NoiseEnv(), []
    loaded = DoubleDQN.load(path, env)
    watch = Each(lambda m: seen.append((m.exploration_rate, m._n_updates - model._n_updates)))
    loaded.learn(900, watch, reset_num_timesteps=False)
    rates, updates = zip(*seen, strict=True)
    assert set(rates) == {0.05}
    assert updates[60] == 0 < updates[70]
    assert env.actions[:60].count(1) > 50


@pytest.mark.parametrize("saver", [DoubleDQN, DQN])
def test_new_n_steps_and_gamma_reach_the_buffer_without_a_warning(saver, path):
    model = small(saver, CountingEnv(), n_steps=3).learn(20)
    model.save(path)
    model.save_replay_buffer(path.with_name("replay"))
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        loaded = DoubleDQN.load(path, gamma=0.5, n_steps=5)
        loaded.load_replay_buffer(path.with_name("replay"))
    assert type(loaded.replay_buffer) is CompactReplayBuffer
    assert loaded.replay_buffer.sample(100).rewards.max() == 1 + 1 / 2 + 1 / 4 + 1 / 8 + 1 / 16


def test_stock_dqn_opens_and_trains_our_file_without_this_package(path):
    model = small(n_steps=2).learn(40)
    model.save(path)
    script = f"""
import sys
sys.modules["sb3_double_dueling"] = None
from stable_baselines3 import DQN
print(DQN.load({str(path)!r}).policy.parameters_to_vector().sum())
"""
    result = subprocess.run([sys.executable, "-W", "error::UserWarning", "-c", script], capture_output=True, text=True)
    assert np.float32(result.stdout) == weights(model).sum(), result.stderr
    stock = DQN.load(path, NoiseEnv()).learn(40)
    stock.save(path)
    back = DoubleDQN.load(path, NoiseEnv())
    assert np.array_equal(weights(back), weights(stock)) and type(back.replay_buffer) is CompactReplayBuffer
    assert back.learn(40).policy.optimizer.state_dict()["state"][0]["step"] == 24


def test_loading_as_another_variant_is_never_silent(path):
    small(DuelingDQN).save(path)
    with pytest.raises(ValueError, match=r"DuelingDQN saved a dueling.*Load it with DuelingDQN"):
        DoubleDQN.load(path)
    with pytest.warns(UserWarning, match="goes on as DuelingDoubleDQN"):
        DuelingDoubleDQN.load(path)
    with pytest.raises(ValueError, match="layer_norm=False"):
        DuelingDQN.load(path, layer_norm=True)
    small(DQN).save(path)
    with pytest.raises(ValueError, match="Load it with VanillaDQN or DoubleDQN"):
        DuelingDQN.load(path)
    A2C("MlpPolicy", NoiseEnv(), device="cpu").save(path)
    with pytest.raises(ValueError, match="ActorCriticPolicy"):
        VanillaDQN.load(path)


def test_a_new_seed_on_loading_gives_a_new_run(path):
    small(env=CountingEnv()).learn(20).save(path)
    first, again, other = (weights(DoubleDQN.load(path, CountingEnv(), seed=seed).learn(40)) for seed in (1, 1, 2))
    assert np.array_equal(first, again) and not np.array_equal(first, other)


class Unsavable:
    def __reduce__(self):
        raise OSError("No space left on device")


def test_a_failed_save_leaves_the_old_files_and_nothing_else(path):
    model = small().learn(20)
    for save in (model.save, model.save_replay_buffer):
        save(path)
    before = {file.name: file.read_bytes() for file in path.parent.iterdir()}
    model.note = model.replay_buffer.note = Unsavable()
    for save in (model.save, model.save_replay_buffer):
        with pytest.raises(OSError, match="No space"):
            save(path)
    assert {file.name: file.read_bytes() for file in path.parent.iterdir()} == before
    assert set(before) == {"model.zip", "model.pkl"}


def test_damaged_foreign_and_newer_files_get_a_clear_error(path):
    model = small().learn(20)
    kinds = (
        (".zip", model.save, DoubleDQN.load, model),
        (".pkl", model.save_replay_buffer, model.load_replay_buffer, model.replay_buffer),
    )
    for suffix, save, load, owner in kinds:
        file = path.with_suffix(suffix)
        save(file)
        whole = file.read_bytes()
        for content in (b"", whole[:100], whole[:-30], b"gamma: 0.9\n", pickle.dumps([1])):
            file.write_bytes(content)
            with pytest.raises(ValueError, match=f"model{suffix} is cut short, damaged or not"):
                load(file)
        owner.format_version += 1
        save(file)
        with pytest.raises(ValueError, match=r"format 2.*upgrade"):
            load(file)
    assert model.replay_buffer.size() == 20


def test_a_replay_of_another_shape_is_refused_at_once(path):
    small().learn(20).save_replay_buffer(path)
    with pytest.raises(ValueError, match="n_envs=1, and the model has n_envs=4"):
        small(env=make_vec_env(NoiseEnv, 4)).load_replay_buffer(path)
    with pytest.raises(ValueError, match="observation_space"):
        small(env=CountingEnv()).load_replay_buffer(path)


def test_schedules_that_the_user_assigned_survive_loading_unless_replaced(path):
    model = small()
    model.exploration_schedule, model.lr_schedule = lambda _: 0.77, lambda _: 0.007
    model.learn(20).save(path)
    for options, expected in (({}, (0.77, 0.007)), ({"exploration_final_eps": 0.2, "learning_rate": 0.1}, (0.2, 0.1))):
        loaded = DoubleDQN.load(path, NoiseEnv(), **options).learn(20, reset_num_timesteps=False)
        assert (loaded.exploration_rate, loaded.policy.optimizer.param_groups[0]["lr"]) == expected


def test_options_that_stock_dqn_lacks_do_not_stop_it(path):
    options = {"policy_kwargs": {"net_arch": [1e1]}, "layer_norm": True}
    small(optimize_memory_usage=True, max_grad_norm=None, **options).save(path)
    assert DQN.load(path, NoiseEnv()).learn(20)._n_updates == 3
    assert DoubleDQN.load(path, **options).q_net.net_arch == [10]


@pytest.mark.posix
def test_saving_over_a_private_file_keeps_it_private(path):
    path.with_suffix(".zip").touch(0o600)
    small().save(path)
    assert path.with_suffix(".zip").stat().st_mode & 0o777 == 0o600
