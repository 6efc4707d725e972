import pickle
import runpy
import subprocess
import sys

import gymnasium as gym
import numpy as np
import pytest
import yaml
from stable_baselines3.common import atari_wrappers as sb3
from stable_baselines3.common.env_util import make_atari_env, make_vec_env
from stable_baselines3.common.monitor import Monitor, load_results
from stable_baselines3.common.vec_env import SubprocVecEnv, VecFrameStack, VecTransposeImage

from sb3_double_dueling.atari import AtariWrapper, NativeAtari, make_native_atari_env
from sb3_double_dueling.atari.emulator import NativeGame

BREAKOUT = "BreakoutNoFrameskip-v4"
NO_RENDERING = {"render_mode": None}
SHORT_GAMES = {"max_num_frames_per_episode": 100}
ALL_GAMES = [env_id for env_id in gym.registry if env_id.startswith("ALE/")]


def play(env, n_steps):
    """Yield (observations, rewards, dones, infos) of seeded random play."""
    env.reset()
    for actions in np.random.default_rng(0).integers(env.action_space.n, size=(n_steps, env.num_envs)):
        yield env.step(actions)


def grey_error(frames, expected):
    return np.abs(frames.astype(np.int16) - expected).mean()


def play_both(env_id, n_envs, n_steps, wrapper=sb3.AtariWrapper, env_kwargs=None, **options):
    """Check a native env against an ordinary one. Return the scores and the mean grey error."""
    # The two draw their no-op starts from different generators.
    arguments = {"env_kwargs": env_kwargs, "wrapper_kwargs": {"noop_max": 0, **options}}
    native = make_native_atari_env(env_id, n_envs, seed=0, **arguments)
    ordinary = make_vec_env(env_id, n_envs, seed=0, wrapper_class=wrapper, **arguments)
    ordinary = VecTransposeImage(VecFrameStack(ordinary, 4))
    assert (native.observation_space, native.action_space) == (
        ordinary.observation_space,
        ordinary.action_space,
    )
    scores, errors = [], []
    for got, expected in zip(play(native, n_steps), play(ordinary, n_steps), strict=True):
        errors.append(grey_error(got[0], expected[0]))
        np.testing.assert_array_equal(got[1], expected[1])
        np.testing.assert_array_equal(got[2], expected[2])
        for info, expected_info in zip(got[3], expected[3], strict=True):
            assert info.keys() == expected_info.keys()
            assert info["lives"] == expected_info["lives"]
            assert info["TimeLimit.truncated"] == expected_info["TimeLimit.truncated"]
            if "episode" in info:
                assert info["episode"]["r"] == expected_info["episode"]["r"]
                assert info["episode"]["l"] == expected_info["episode"]["l"]
                scores.append(info["episode"]["r"])
            elif "terminal_observation" in info:
                errors.append(grey_error(info["terminal_observation"], expected_info["terminal_observation"]))
    return scores, np.mean(errors)


@pytest.mark.parametrize(
    ("game", "n_envs", "n_steps", "options", "allowed_error"),
    [
        ("Breakout", 2, 450, {}, 0),
        ("Breakout", 1, 250, {"terminal_on_life_loss": False, "frame_skip": 6, "screen_size": 64}, 0),
        ("SpaceInvaders", 1, 750, {}, 0.001),
        ("Qbert", 1, 400, {"clip_reward": False}, 0.1),
    ],
)
def test_it_plays_as_sb3s_wrappers_do(game, n_envs, n_steps, options, allowed_error):
    scores, error = play_both(f"{game}NoFrameskip-v4", n_envs, n_steps, **options)
    assert scores
    assert error <= allowed_error


def test_a_pal_game_does_not_flash():
    assert play_both("AirRaidNoFrameskip-v4", 1, 40)[1] == 0


def test_single_frames_and_the_full_action_space():
    assert play_both(BREAKOUT, 1, 60, env_kwargs={"full_action_space": True}, frame_skip=1)[1] == 0


@pytest.mark.slow
@pytest.mark.parametrize("env_id", ALL_GAMES)
def test_every_game(env_id):
    _, error = play_both(env_id, 1, 200, AtariWrapper, {"repeat_action_probability": 0.0})
    assert error < 1


def test_a_game_that_ends_in_an_interrupted_step_is_still_reported():
    env = make_native_atari_env(BREAKOUT, seed=0, wrapper_kwargs={"terminal_on_life_loss": False})
    fire = np.array([1])
    env.reset()
    length = next(step for step in range(1000) if env.step(fire)[2][0])
    env.seed(0)
    env.reset()
    for _ in range(length):
        env.step(fire)
    env.step_async(fire)
    assert "episode" in env.step(fire)[3][0]


def test_the_score_includes_the_noop_start():
    game = gym.make("ALE/Skiing-v5", frameskip=1)  # its clock costs points from the first frame
    game.reset(seed=0)
    scores = np.cumsum([game.step(0)[1] for _ in range(110)])
    env = make_native_atari_env("ALE/Skiing-v5", seed=0, env_kwargs=SHORT_GAMES)
    env.reset()
    infos = [env.step(np.array([0]))[3][0] for _ in range(80)]
    episodes = [info["episode"] for info in infos if "episode" in info]
    assert len(episodes) >= 3
    assert [episode["r"] for episode in episodes] == [scores[episode["l"] - 1] for episode in episodes]


def test_breakout_goes_on_though_the_agent_never_fires():
    env = make_native_atari_env(BREAKOUT, seed=0)
    env.reset()
    infos = [env.step(np.array([0]))[3][0] for _ in range(200)]
    ends = [info for info in infos if "terminal_observation" in info][:5]
    assert [info["lives"] for info in ends] == [4, 3, 2, 1, 0]
    assert ["episode" in info for info in ends] == [False] * 4 + [True]


def test_observations_slide_and_are_never_overwritten():
    env = make_native_atari_env(BREAKOUT, 2, seed=0, env_kwargs={"max_num_frames_per_episode": 250})
    kept, last, truncations = [], None, set()
    for observations, rewards, dones, infos in play(env, 90):
        for index, info in enumerate(infos if last is not None else []):
            following = info.get("terminal_observation", observations[index])
            np.testing.assert_array_equal(following[:-1], last[index, 1:])
            assert following[-1].any()
            kept.append((following, following.copy()))
            if dones[index]:
                assert not observations[index, :-1].any()
                truncations.add(info["TimeLimit.truncated"])
        kept += [(array, array.copy()) for array in (observations, rewards, dones)]
        last = observations
    env.reset()
    assert truncations == {False, True}
    assert all(np.array_equal(array, copy) for array, copy in kept)


def test_large_seeds_repeat_and_each_game_has_its_own():
    env = make_native_atari_env("ALE/Breakout-v5", 2, 2**32 - 1, wrapper_kwargs={"terminal_on_life_loss": False})

    def history():
        env.reset()
        steps = [env.step(np.array([action, action])) for action in [1, 3] * 100]
        assert any(dones.any() for _, _, dones, _ in steps[:-10])  # reaches the second console
        return np.array([observations for observations, *_ in steps])

    first = history()
    env.seed(2**32 - 1)
    np.testing.assert_array_equal(history(), first)
    assert not np.array_equal(first[:, 0], first[:, 1])


@pytest.mark.parametrize(
    ("env_id", "options"), [("ALE/Breakout-v5", {}), (BREAKOUT, {"action_repeat_probability": 0.25})]
)
def test_sticky_actions_are_kept(env_id, options):
    env = make_native_atari_env(env_id, wrapper_kwargs={"noop_max": 0, **options})

    def history(seed):
        game = env.envs[0].unwrapped
        game.reset(seed=seed)
        return [game.step(action)[0] for action in [2, 3] * 20]

    assert not np.array_equal(history(0), history(1))  # nothing else here is random


def test_monitor_files_are_written_then_appended_to(tmp_path):
    games = []
    for override in (True, False):
        env = make_native_atari_env(
            BREAKOUT,
            monitor_dir=str(tmp_path),
            env_kwargs=SHORT_GAMES,
            monitor_kwargs={"override_existing": override, "info_keywords": ("lives",)},
        )
        assert env.env_is_wrapped(Monitor) == env.env_is_wrapped(sb3.ClipRewardEnv) == [True]
        games += [infos[0]["episode"] for *_, infos in play(env, 60) if "episode" in infos[0]]
        env.close()
    rows = load_results(str(tmp_path)).sort_values("index")
    assert len(games) >= 4
    assert rows[["r", "l", "lives"]].values.tolist() == [[game["r"], game["l"], game["lives"]] for game in games]
    assert rows["l"].between(100, 103).all()


@pytest.mark.slow
def test_subprocess_envs_are_replaced(tmp_path):
    workers = make_vec_env(
        f"ale_py:{BREAKOUT}",
        monitor_dir=str(tmp_path),
        wrapper_class=AtariWrapper,
        env_kwargs=NO_RENDERING | SHORT_GAMES,
        vec_env_cls=SubprocVecEnv,
    )
    env = NativeAtari(workers)
    n_games = sum("episode" in infos[0] for *_, infos in play(env, 60))
    assert not workers.processes[0].is_alive()
    assert len(load_results(str(tmp_path))) == n_games > 0


def test_rendering_keeps_the_ordinary_env():
    env = make_native_atari_env(BREAKOUT, env_kwargs={"render_mode": "rgb_array"})
    assert env.reset().shape == (1, 4, 84, 84)
    assert env.render().shape == (210, 160, 3)


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"env_kwargs": {"mode": 4}}, "mode=4"),
        ({"env_kwargs": {"max_episode_steps": 50}}, "TimeLimit"),
        ({"env_id": "ALE/Breakout-v5", "wrapper_class": sb3.AtariWrapper}, "frameskip=4"),
        ({"env_id": "ALE/Breakout-v5", "wrapper_kwargs": {"action_repeat_probability": 0.1}}, "sticky"),
        ({"wrapper_class": lambda env: gym.wrappers.ClipReward(AtariWrapper(env), 0, 1)}, "ClipReward "),
        ({"wrapper_class": lambda env: sb3.MaxAndSkipEnv(sb3.WarpFrame(env))}, "MaxAndSkipEnv"),
        ({"wrapper_class": None}, "raw screens"),
        ({"env_id": "CartPole-v1", "wrapper_class": None}, "CartPoleEnv"),
    ],
)
def test_what_it_cannot_reproduce_is_refused(changes, cause):
    arguments = {"env_id": BREAKOUT, "wrapper_class": AtariWrapper, **changes}
    arguments["env_kwargs"] = NO_RENDERING | changes.get("env_kwargs", {})
    with pytest.raises(ValueError, match=cause):
        NativeAtari(make_vec_env(**arguments))


def test_it_must_be_the_first_vec_wrapper():
    with pytest.raises(ValueError, match="apply NativeAtari first"):
        NativeAtari(VecFrameStack(make_atari_env(BREAKOUT, env_kwargs=NO_RENDERING), 4))


def test_misuse_is_reported_and_leaves_the_env_usable():
    env = make_native_atari_env(BREAKOUT, 2, seed=0)
    with pytest.raises(RuntimeError, match="needs reset"):
        env.step(np.array([0, 0]))
    env.reset()
    with pytest.raises(ValueError, match="Action 4 is not in Discrete"):
        env.step(np.array([0, 4]))
    before = [info["frame_number"] for info in env.step(np.array([0, 0]))[3]]
    after = [info["frame_number"] for info in env.step(np.array([0, 0]))[3]]
    assert np.subtract(after, before).tolist() == [4, 4]
    env.step_async(np.array([0, 0]))
    assert env.reset().shape == (2, 4, 84, 84)
    assert pickle.loads(pickle.dumps(env.envs[0])).reset()[0].shape == (1, 84, 84)


FORKING = f"""
import os, signal, sys
import numpy as np
from sb3_double_dueling.atari import make_native_atari_env

closed, left_open = (make_native_atari_env("{BREAKOUT}", seed=0) for _ in range(2))
action = np.array([1])
closed.reset(), left_open.reset()
closed.step_async(action)
if os.fork() == 0:
    signal.alarm(30)  # ends a child that hangs
    for use in (closed.step_wait, closed.reset, lambda: left_open.step(action)):
        try:
            use()
        except RuntimeError as error:
            print(error)
    closed.close()
    sys.exit()
assert os.wait()[1] == 0
assert np.array_equal(closed.step_wait()[0], left_open.step(action)[0])
"""


@pytest.mark.posix
def test_a_forked_child_gets_an_error_and_can_exit_while_the_parent_plays_on():
    result = subprocess.run([sys.executable, "-c", FORKING], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert result.stdout.count("Make the env in the process that uses it") == 3


@pytest.mark.parametrize("stacking", [{"frame_stack": 4}, pytest.param({}, marks=pytest.mark.slow)])
@pytest.mark.filterwarnings("ignore")
def test_the_zoo_trains_evaluates_replays_and_records(stacking, tmp_path, monkeypatch, capsys):
    settings = {
        "env_wrapper": ["stable_baselines3.common.atari_wrappers.AtariWrapper"],
        "vec_env_wrapper": "sb3_double_dueling.atari.NativeAtari",
        "policy": "CnnPolicy",
        "n_timesteps": 100,
        "buffer_size": 100,
        "learning_starts": 90,
        **stacking,
    }
    (tmp_path / "native.yml").write_text(yaml.safe_dump({"atari": settings}))
    monkeypatch.chdir(tmp_path)
    built = []
    build = NativeGame.__init__
    monkeypatch.setattr(NativeGame, "__init__", lambda *args: built.append(build(*args)))

    def native_games_in(command, arguments):
        built.clear()
        monkeypatch.setattr(sys, "argv", f"{command} --algo dqn --env {BREAKOUT} -f logs {arguments}".split())
        runpy.run_module(f"rl_zoo3.{command}", run_name="__main__")
        return len(built)

    short_games = "--env-kwargs max_num_frames_per_episode:100"
    assert native_games_in("train", f"--conf-file native.yml --eval-freq 100 {short_games}") == 2
    run = tmp_path / "logs" / "dqn" / f"{BREAKOUT}_1"
    assert len(load_results(str(run))) >= 4
    assert np.load(run / "evaluations.npz")["ep_lengths"].min() >= 100
    assert native_games_in("enjoy", "--no-render -n 40") == 1
    assert "Atari Episode Score" in capsys.readouterr().out
    assert native_games_in("record_video", "--no-render -n 10") == 0
    assert next(run.glob("videos/*.mp4")).stat().st_size > 0
