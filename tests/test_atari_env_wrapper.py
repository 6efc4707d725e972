import copy
import subprocess
import sys

import cv2
import gymnasium as gym
import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st
from stable_baselines3.common import atari_wrappers as sb3
from stable_baselines3.common.env_util import make_vec_env

from sb3_double_dueling.atari import AtariWrapper, make_native_atari_env
from sb3_double_dueling.atari.shrink import Shrinker


def frames_per_step(env):
    env.reset(seed=0)
    return set(np.diff([env.step(0)[4]["frame_number"] for _ in range(8)]))


@pytest.mark.parametrize(
    "env_id",
    ["ALE/Pong-v5", "Pong-v4", "PongNoFrameskip-v4", "ALE/Backgammon-v5", "ALE/VideoCheckers-v5"],
)
def test_a_step_is_four_frames(env_id):
    assert frames_per_step(AtariWrapper(gym.make(env_id))) == {4}


def test_a_copy_keeps_the_frame_skip():
    assert frames_per_step(copy.deepcopy(AtariWrapper(gym.make("ALE/Pong-v5")))) == {4}


@pytest.mark.parametrize(
    ("env_id", "options"),
    [
        ("BreakoutNoFrameskip-v4", {}),
        ("ALE/MsPacman-v5", {"clip_reward": False, "screen_size": 64}),
        ("AirRaidNoFrameskip-v4", {"action_repeat_probability": 0.25, "terminal_on_life_loss": False}),
    ],
)
def test_it_equals_sb3s_wrapper(env_id, options):
    ours = make_vec_env(env_id, seed=3, wrapper_class=AtariWrapper, wrapper_kwargs=options)
    theirs = make_vec_env(
        env_id, seed=3, wrapper_class=sb3.AtariWrapper, wrapper_kwargs=options, env_kwargs={"frameskip": 1}
    )
    np.testing.assert_array_equal(ours.reset(), theirs.reset())
    for action in np.random.default_rng(0).integers(ours.action_space.n, size=(150, 1)):
        for got, expected in zip(ours.step(action)[:3], theirs.step(action)[:3], strict=True):
            np.testing.assert_array_equal(got, expected)


@pytest.mark.parametrize(("channels", "grayscale"), [((), True), ((3,), True), ((3,), False)])
@settings(max_examples=40)
@given(st.sampled_from([210, 214, 220, 230, 250]), st.integers(1, 260), st.integers(1, 230))
@example(210, 84, 84)
@example(210, 52, 52)
@example(210, 105, 80)  # blocks of 2 by 2
@example(210, 35, 80)  # other whole blocks
@example(210, 210, 160)
@example(210, 224, 224)
def test_the_shrinker_equals_opencv(channels, grayscale, screen_height, height, width):
    rng = np.random.default_rng(0)
    screen = np.zeros((screen_height, 160, *channels), np.uint8)
    shrink = Shrinker(height, width, grayscale)
    for share_changed in (0, 1, 0.001, 0, 0.02):
        changed = rng.random(screen.shape) < share_changed
        screen[changed] = rng.integers(256, size=changed.sum())
        source = cv2.cvtColor(screen, cv2.COLOR_RGB2GRAY) if channels and grayscale else screen
        expected = cv2.resize(source, (width, height), interpolation=cv2.INTER_AREA)
        np.testing.assert_array_equal(shrink(screen), np.atleast_3d(expected))
        shrink = copy.deepcopy(shrink)


def test_every_colour_has_opencvs_grey():
    shrink, screen = Shrinker(256, 256), np.empty((256, 256, 3), np.uint8)
    screen[..., 1], screen[..., 2] = np.indices((256, 256))
    for red in range(256):
        screen[..., 0] = red
        assert np.array_equal(shrink(screen)[..., 0], cv2.cvtColor(screen, cv2.COLOR_RGB2GRAY))


def test_screens_under_other_wrappers_are_checked():
    def wrapped(change):  # It keeps the game's observation space, which is then wrong.
        return gym.wrappers.TransformObservation(gym.make("PongNoFrameskip-v4"), change, None)

    ours, theirs = (
        wrapper(wrapped(lambda screen: screen[34:194, ::-1]), frame_skip=1).reset(seed=0)[0]
        for wrapper in (AtariWrapper, sb3.AtariWrapper)
    )
    np.testing.assert_array_equal(ours, theirs)
    with pytest.raises(ValueError, match="RGB bytes, not float64"):
        AtariWrapper(wrapped(lambda screen: screen / 255), frame_skip=1).reset()


def test_colour_frames_equal_gymnasiums():
    ours = AtariWrapper(gym.make("ALE/Qbert-v5"), grayscale=False)
    theirs = gym.wrappers.ResizeObservation(AtariWrapper(gym.make("ALE/Qbert-v5")).env.env.env, (84, 84))
    assert ours.observation_space == theirs.observation_space
    np.testing.assert_array_equal(ours.reset(seed=0)[0], theirs.reset(seed=0)[0])
    for action in [2, 3, 4, 5] * 15:
        np.testing.assert_array_equal(ours.step(action)[0], theirs.step(action)[0])


def test_colour_frames_are_the_grey_ones_before_conversion():
    colour, grey = (AtariWrapper(gym.make("ALE/SpaceInvaders-v5"), grayscale=flag) for flag in (False, True))
    frame, expected = colour.reset(seed=0)[0], grey.reset(seed=0)[0]
    assert frame in colour.observation_space and frame.shape == (84, 84, 3)
    assert (frame[..., 0] != frame[..., 2]).any()
    np.testing.assert_allclose(cv2.cvtColor(frame, cv2.COLOR_RGB2GRAY), expected[..., 0].astype(int), atol=1)
    with pytest.raises(ValueError, match="grayscale=False"):
        make_native_atari_env("ALE/Pong-v5", wrapper_kwargs={"grayscale": False})


def test_bad_arguments_are_named():
    env = gym.make("ALE/Backgammon-v5")
    for name, value in [
        ("frame_skip", 0),
        ("noop_max", -1),
        ("screen_size", 8.5),
        ("action_repeat_probability", 2),
        ("action_repeat_probability", 0.25),  # this game has no NOOP
    ]:
        with pytest.raises(ValueError, match=name):
            AtariWrapper(env, **{name: value})
    with pytest.raises(ValueError, match="needs an Atari env"):
        AtariWrapper(gym.make("CartPole-v1"))
    with pytest.raises(ValueError, match="obs_type"):
        AtariWrapper(gym.make("ALE/Pong-v5", obs_type="ram"))


def test_the_shipped_atari_settings_train_and_record_without_opencv(tmp_path):
    code = """
import runpy, sys
sys.modules["cv2"] = None
import sb3_double_dueling
sb3_double_dueling.register()

def zoo(command, options, *changes):
    sys.argv = [command, *f"--algo ddqn --env ALE/Pong-v5 -f logs {options}".split(), *changes]
    runpy.run_module(f"rl_zoo3.{command}", run_name="__main__")

small = ["--hyperparams", "learning_starts:0", "batch_size:2", "buffer_size:100", "n_envs:2"]
colour = "env_wrapper:[{'sb3_double_dueling.atari.AtariWrapper':{'grayscale':False}}]"
for settings, *changes in [("nature",), ("plain",), ("bai",), ("bai", colour), ("default",)]:
    zoo("train", f"-n 8 --eval-freq -1 --num-threads 1 --conf-file {settings}", *small, *changes)
zoo("record_video", "--no-render -n 4")
"""
    subprocess.run([sys.executable, "-c", code], cwd=tmp_path, check=True)
    assert len(list(tmp_path.glob("logs/ddqn/*/ALE-Pong-v5.zip"))) == 5
    assert next(tmp_path.glob("logs/ddqn/*/videos/*.mp4")).stat().st_size > 0
