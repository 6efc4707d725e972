import re
from argparse import Namespace

import pytest
import torch as th
from hypothesis import given, settings
from hypothesis import strategies as st
from test_zoo_helpers import train

from sb3_double_dueling import DoubleDQN, register
from sb3_double_dueling.algorithms.variants import VARIANTS
from sb3_double_dueling.cli import main
from sb3_double_dueling.zoo.hyperparams import SHIPPED, read_block, read_blocks, resolve_conf_file
from sb3_double_dueling.zoo.settings import clean_settings

CLEAN = """\
CartPole-v1:
  n_timesteps: 100
  learning_rate: 0.0001
  buffer_size: 100000
  batch_size: 16
  learning_starts: 20
  layer_norm: true
  max_grad_norm: null
  policy_kwargs: "dict(net_arch=[16])"
"""


def manager_for(tmp_path, content, env="CartPole-v1", **options):
    from rl_zoo3.exp_manager import ExperimentManager

    register()
    conf = tmp_path / "mine.yml"
    conf.write_bytes(content if isinstance(content, bytes) else content.encode())
    return ExperimentManager(Namespace(), "ddqn", env, str(tmp_path), config=str(conf), eval_freq=-1, **options)


def read(tmp_path, content, **options):
    return repr(manager_for(tmp_path, content, **options).read_hyperparameters()[1])


SAME = {
    "bom": CLEAN.encode("utf-8-sig"),
    "utf-16": CLEAN.encode("utf-16"),
    "crlf": CLEAN.replace("\n", "\r\n"),
    "comments": "---\n# γ, réglé\n\n" + CLEAN.replace("\n", "  # note \n"),
    "exponents": CLEAN.replace("0.0001", "1e-4").replace("100000", "1e5").replace(": 100\n", ": 1E+2\n"),
    "tagged floats": CLEAN.replace("100000", "!!float 1e5").replace(": 16", ": 16.0"),
    "underscores": CLEAN.replace("100000", "100_000"),
    "leading zero": CLEAN.replace(": 16", ": 016"),
    "quoted": CLEAN.replace("0.0001", '"1e-4"').replace("100000", "'100000'").replace("true", '"True"'),
    "python words": CLEAN.replace("null", "None").replace("true", "yes"),
    "merged": CLEAN.replace("CartPole-v1:", "base: &base") + "CartPole-v1:\n  <<: *base\n  batch_size: 16\n",
    "default block": CLEAN.replace("CartPole-v1", "default") + "CartPole-v0:\n  gamma: 0.5\n",
    "emptied option": CLEAN + "  frame_stack:\n  vec_env_wrapper: None\n",
}


@pytest.mark.parametrize("name", SAME)
def test_a_file_as_people_save_it_reads_like_a_clean_one(tmp_path, name):
    assert read(tmp_path, SAME[name]) == read(tmp_path, CLEAN)


def test_exponents_give_the_same_weights_from_a_file_and_from_the_command_line(tmp_path):
    (tmp_path / "clean.yml").write_text(CLEAN)
    (tmp_path / "typed.yml").write_text(SAME["exponents"])
    (tmp_path / "other.yml").write_text(CLEAN.replace("0.0001", "0.1").replace("100000", "30"))
    (tmp_path / "module.py").write_text(f"hyperparams = {read_blocks(str(tmp_path / 'typed.yml'))}")
    override = ["--hyperparams", "learning_rate:1e-4", "buffer_size:1e5"]
    weights = []
    for conf, *options in (["clean.yml"], ["typed.yml"], ["module.py"], ["other.yml", *override]):
        run = train(tmp_path, "--conf-file", tmp_path / conf, *options)
        model = DoubleDQN.load(run / "CartPole-v1.zip")
        assert model._n_updates == 20
        weights.append(model.q_net.state_dict())
    for other in weights[1:]:
        th.testing.assert_close(other, weights[0], rtol=0, atol=0)


@settings(derandomize=True, max_examples=60, deadline=None)
@given(st.integers(1, 9999), st.integers(0, 5), st.sampled_from(["{}e{}", "{}E+{}", "{}.0e{}", " {}.e0{} "]))
def test_any_spelling_of_a_whole_number(digits, exponent, spelling):
    text = spelling.format(digits, exponent)
    cleaned = clean_settings({"buffer_size": text, "n_timesteps": text}, "file", DoubleDQN)
    assert [repr(value) for value in cleaned.values()] == [str(digits * 10**exponent)] * 2


REFUSED = {
    "unknown key 'gama'. Did you mean 'gamma'": CLEAN + "  gama: 0.9\n",
    "unknown key 'Gamma'. Did you mean 'gamma'": CLEAN + "  Gamma: 0.9\n",
    "unknown key 'xyz'. Known keys": CLEAN + "  xyz: 0.9\n",
    "'batch_size' is given twice, on lines 5 and 10": CLEAN + "  batch_size: 64\n",
    "'CartPole-v1' is given twice": CLEAN * 2,
    "'gamma' is outside any block": CLEAN + "gamma: 0.9\n",
    "'seed' is set by the option --seed": CLEAN + "  seed: 3\n",
    "no block 'CartPole-v1' and no block 'default'": CLEAN.replace("CartPole", "Acrobot"),
    "'cartpole-v1' is not an env id": CLEAN.replace("CartPole", "cartpole") + "default:\n  gamma: 0.9\n",
    "'CartPole-v2' is not an env id": CLEAN.replace("v1", "v2") + "default:\n  gamma: 0.9\n",
    "'CartPole-v1' must hold indented": "CartPole-v1:\n",
    "'CartPole' is not an env id": CLEAN.replace("-v1", "") + "default:\n  gamma: 0.9\n",
    "'n_timesteps: 100.000' is ambiguous. Write 100_000 or 100": CLEAN.replace(": 100\n", ": 100.000\n"),
    "'buffer_size: 50.000' is ambiguous": CLEAN.replace("100000", "'50.000'"),
    "'window: 1.000' is ambiguous": CLEAN + "  callback: {sb3_double_dueling.TargetQCallback: {window: 1.000}}\n",
    "'train_freq: 1.000' is ambiguous": CLEAN + "  train_freq: [1.000, step]\n",
    "'net_arch: 1.000' is ambiguous": CLEAN.replace('"dict(net_arch=[16])"', "{net_arch: [1.000, 500]}"),
    "from 1 to 1,024, not 10000000": CLEAN + "  n_envs: 1e7\n",
    "limit of 200,000 bytes": CLEAN + "".join(f"b{n}: {{}}\n" for n in range(60_000)),
    "expand past the limit": CLEAN
    + "a0: &a0 {x: 1}\n"
    + "".join(f"a{n + 1}: &a{n + 1} {{<<: [*a{n}, *a{n}, *a{n}]}}\n" for n in range(40)),
    "inside the value that it names": CLEAN + "  env_kwargs: &a {x: *a}\n",
    "recursion": CLEAN + "  env_kwargs: " + "[" * 2000,
    "must map an env id": "",
    "line 2": CLEAN.replace("  ", "\t"),
    "cannot be read as YAML": (CLEAN + "# réglé\n").encode("cp1252"),
    "'n_timesteps' is missing": CLEAN.replace("  n_timesteps: 100\n", ""),
    "'n_timesteps' cannot be '100,000'": CLEAN.replace(": 100\n", ": 100,000\n"),
    "'n_envs' cannot be 1.5": CLEAN + "  n_envs: 1.5\n",
    "'learning_rate' cannot be '0,0001'": CLEAN.replace("0.0001", "0,0001"),
    "'learning_rate' cannot be 'cos_1e-3'": CLEAN.replace("0.0001", "cos_1e-3"),
    "'policy_kwargs' cannot be": CLEAN.replace('"dict', "“dict").replace(')"', ")”"),
    "activation_fn needs a class": CLEAN.replace('"dict(net_arch=[16])"', "{activation_fn: nn.Tanh}"),
    "'env_wrapper' cannot be 'gymnasium.wrappers.Nope'": CLEAN + "  env_wrapper: gymnasium.wrappers.Nope\n",
    "'callback' cannot be": CLEAN + "  callback:\n  - sb3_double_dueling.TargetQCallback:\n    window: 1\n",
    "net_arc": CLEAN.replace("net_arch", "net_arc"),
    "gamma": CLEAN + "  gamma: 0,99\n",
    "tau": CLEAN + "  tau:\n",
    "buffer_size": CLEAN.replace("100000", "100k"),
    "batch_size": CLEAN.replace(": 16", ": 0"),
    "layer_norm": CLEAN.replace("true", "ture"),
    "loss": CLEAN + "  loss: l3\n",
    "train_freq": CLEAN + "  train_freq: (4, step)\n",
    "MLPPolicy": CLEAN + "  policy: MLPPolicy\n",
}


@pytest.mark.parametrize("message", REFUSED)
def test_a_mistake_is_refused_with_the_file_and_the_key(tmp_path, message):
    with pytest.raises(ValueError, match=re.escape(message)) as error:
        manager_for(tmp_path, REFUSED[message]).setup_experiment()
    assert str(tmp_path / "mine.yml") in str(error.value)


def test_a_game_needs_its_own_block_or_atari(tmp_path):
    with pytest.raises(ValueError, match="no block 'ALE/Pong-v5' and no block 'atari'"):
        read(tmp_path, SAME["default block"], env="ALE/Pong-v5")


@pytest.mark.parametrize("name", ["Pong", "Pong-v5", "ALE-Pong-v5", "PongNoFrameskip-v5", "ale_py:ALE/Pong-v5"])
def test_a_block_that_was_meant_for_a_game_is_named(tmp_path, name):
    with pytest.raises(ValueError, match=f"'{name}' is not an env id. Did you mean 'ALE/Pong-v5'"):
        read(tmp_path, CLEAN.replace("CartPole-v1", "atari") + f"{name}:\n  gamma: 0.5\n", env="ALE/Pong-v5")


def test_three_decimals_are_fine_where_no_count_is_meant(tmp_path):
    assert read(tmp_path, CLEAN + "  tau: 1.000\n") == read(tmp_path, CLEAN + "  tau: 1.0\n")


def test_an_ambiguous_count_on_the_command_line_is_refused(tmp_path):
    with pytest.raises(ValueError, match=r"'buffer_size: 100\.000' is ambiguous"):
        train(tmp_path, "-n", 1, "--hyperparams", "tau:1.000", "buffer_size:100.000")


@pytest.mark.parametrize("option", ["-n 100.000", "--sweep buffer_size=500,100.000", "--hyperparams n_steps:100.000"])
def test_compare_refuses_an_ambiguous_count_too(option, capsys):
    with pytest.raises(SystemExit):
        main(["compare", "--env", "CartPole-v1", "--dry-run", *option.split()])
    assert "is ambiguous. Write 100_000 or 100" in capsys.readouterr().err


def test_none_inside_a_value_is_not_text(tmp_path):
    nested = "  env_kwargs: {a: None, b: 'None', c: Nonesuch}\n"
    saved = manager_for(tmp_path, CLEAN + nested).read_hyperparameters()[1]
    assert saved["env_kwargs"] == {"a": None, "b": "None", "c": "Nonesuch"}


def test_a_mistake_on_the_command_line_is_not_blamed_on_the_file(tmp_path):
    with pytest.raises(ValueError, match=r"^--hyperparams: unknown key 'gama'"):
        read(tmp_path, CLEAN, hyperparams={"gama": 0.9})


def test_a_missing_file_lists_the_shipped_settings():
    for name in ("plian", "folder/missing.yml", "missing.yml"):
        with pytest.raises(ValueError, match=f"{name}.*default.*plain"):
            resolve_conf_file(name)


@pytest.mark.parametrize("path", sorted(SHIPPED.glob("*.yml")), ids=lambda path: path.stem)
def test_shipped_settings_are_valid_for_every_variant(path):
    assert resolve_conf_file(path.stem) == str(path)
    for block in read_blocks(str(path)).values():
        for algorithm in (variant.algorithm for variant in VARIANTS.values()):
            assert clean_settings(block, path.name, algorithm).keys() == block.keys()


def test_plain_settings_have_no_extras():
    blocks = read_blocks(resolve_conf_file("plain"))
    assert {"default", "atari", "LunarLander-v3"} <= blocks.keys()
    for block in blocks.values():
        assert not block.keys() & {"n_steps", "layer_norm", "prioritized_replay"}


def test_the_hour_is_the_default_atari_recipe_with_a_smaller_budget():
    default, hour = (read_blocks(resolve_conf_file(name))["atari"] for name in ("default", "hour"))
    differing = {key for key in default | hour if default.get(key) != hour.get(key)}
    assert differing == {"n_timesteps", "buffer_size", "exploration_fraction"}


@pytest.mark.parametrize(
    ("env", "blocks", "gamma"),
    [
        ("MinAtar/Breakout-v1", ["default", "atari", "minatar"], 2),
        ("MinAtar/Breakout-v1", ["default", "minatar", "MinAtar/Breakout-v1"], 2),
        ("MinAtar/Breakout-v1", ["default", "atari"], 0),
        ("CartPole-v1", ["default", "minatar"], 0),
    ],
)
def test_a_minatar_game_takes_the_minatar_block_if_there_is_one(tmp_path, env, blocks, gamma):
    (path := tmp_path / "mine.yml").write_text("".join(f"{name}:\n  gamma: {n}\n" for n, name in enumerate(blocks)))
    assert read_block(str(path), env, False, ["gamma"]) == {"gamma": gamma}
