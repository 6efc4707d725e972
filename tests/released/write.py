"""Write files.zip: small files of every stored format, and expected.json with what is in them.

Run it on commit d26dcd8 (release 0.1.0), on a POSIX system, from the tests folder:

    PYTHONPATH=<a checkout of d26dcd8> python -m released.write

A later format gets an archive of its own. This one stays as it is, since users keep such files.
"""

import json
import os
import shutil
import subprocess
import tempfile
import time
from pathlib import Path

from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.logger import configure

import sb3_double_dueling as dd
from released import runs


def write_model(name):
    variant, policy, make_env, policy_kwargs, settings = runs.MODELS[name]
    algorithm = getattr(dd, variant)
    model = algorithm(policy, make_env(), policy_kwargs=policy_kwargs, **runs.SETTINGS | settings)
    model.learn(runs.STEPS)
    model.save(f"models/{name}.zip")
    model.save_replay_buffer(f"models/{name}.pkl")
    if policy != "CnnPolicy":
        model.policy.save(f"models/{name}.pth")
    expected = runs.run_contents(model) | {"sample": runs.sample_contents(model.replay_buffer)}

    model = algorithm.load(f"models/{name}.zip", make_env())
    model.load_replay_buffer(f"models/{name}.pkl")
    return expected | {"continued": runs.counters(model.learn(runs.MORE_STEPS, reset_num_timesteps=False))}


def write_checkpoint():
    folder = "checkpoint"
    settings = runs.SETTINGS | runs.PRIORITIZED | {"n_steps": 2, "layer_norm": True, "policy_kwargs": runs.SMALL}
    model = dd.DuelingDoubleDQN("MlpPolicy", runs.normalized_env(folder), **settings)
    model.set_logger(configure(folder, ["csv"]))
    return runs.run_contents(model.learn(runs.CHECKPOINT_STEP, runs.callbacks(folder)))


def kill_after_checkpoint(arguments, folder, step):
    # By name, since the run records its command.
    with subprocess.Popen(["python", *arguments]) as process:
        while (dd.latest_checkpoint(folder) or 0) < step:
            assert process.poll() is None, "It ended before it could be killed."
            time.sleep(0.002)
        time.sleep(0.02)  # so that the logs run past the checkpoint
        process.kill()
    time.sleep(1)  # A study's worker follows its parent.
    assert not Path(folder, "CartPole-v1.zip").exists(), "It finished before it was killed."
    return runs.run_contents(dd.load_checkpoint(folder, make_vec_env("CartPole-v1")))


def write_zoo_run():
    command = f"-m rl_zoo3.train --algo ddqn --env CartPole-v1 --seed 1 -n {runs.ZOO_TOTAL} --save-freq 1000"
    options = "--eval-freq 700 --eval-episodes 2 --num-threads 1 --hyperparams keep_checkpoints:2"
    changes = [f"{key}:{value!r}" for key, value in runs.CHANGES.items()]
    return kill_after_checkpoint([*command.split(), *options.split(), *changes], runs.ZOO_RUN, 2000)


def write_study():
    code = f"from sb3_double_dueling.study import compare; compare(**{runs.STUDY})"
    expected = kill_after_checkpoint(["-c", code], runs.INTERRUPTED, runs.STUDY["n_timesteps"] // 4 + 1)
    for log in Path("study").rglob("run.log"):  # What a worker printed: nothing reads it, and it has absolute paths.
        log.unlink()
    finished = dd.DuelingDoubleDQN.load(Path(runs.FINISHED, "CartPole-v1.zip"))
    return {"interrupted": expected, "finished": runs.model_contents(finished)}


if __name__ == "__main__":
    archive = Path(__file__).absolute().with_name("files")
    with tempfile.TemporaryDirectory() as scratch:
        os.chdir(scratch)
        expected = {name: write_model(name) for name in runs.MODELS}
        expected |= {"checkpoint": write_checkpoint(), "zoo": write_zoo_run(), "study": write_study()}
        Path("expected.json").write_text(json.dumps(expected))
        shutil.make_archive(str(archive), "zip")
