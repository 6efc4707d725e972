"""What only whole processes show: start-up, compilation, short runs and runs side by side."""

import os
import statistics
import subprocess
import sys
import tempfile
from functools import partial
from importlib.util import find_spec
from pathlib import Path

from timing import interleave

OURS, STOCK = "from sb3_double_dueling import DoubleDQN as DQN", "from stable_baselines3 import DQN"
SHORT = "; DQN('MlpPolicy', 'CartPole-v1', seed=0).learn({})"
LONG = (
    "; import time; model = DQN('MlpPolicy', 'Acrobot-v1', seed=0, batch_size=128, train_freq=1,"
    " policy_kwargs={'net_arch': [256, 256]}).learn(200); start = time.perf_counter(); model.learn(6000);"
    " print(time.perf_counter() - start)"
)


def run(code: str, copies: int = 1, **variables: str) -> list[str]:
    command = partial(subprocess.Popen, [sys.executable, "-c", code], stdout=subprocess.PIPE, text=True)
    processes = [command(env=os.environ | variables) for _ in range(copies)]
    outputs = [process.communicate()[0] for process in processes]
    if any(process.returncode for process in processes):
        raise RuntimeError(f"This failed: {code}")
    return outputs


def run_cold(code: str) -> None:
    with tempfile.TemporaryDirectory() as empty:
        run(code, NUMBA_CACHE_DIR=empty)


def run_zoo(algo: str) -> None:
    settings = Path(find_spec("rl_zoo3").origin).parent / "hyperparams" / "dqn.yml"
    with tempfile.TemporaryDirectory() as logs:
        options = ["--algo", algo, "--env", "CartPole-v1", "-n", "5000", "--conf-file", settings, "-f", logs]
        subprocess.run([sys.executable, "-m", "rl_zoo3.train", *options], check=True, capture_output=True)


def difference(label: str, first, second, rounds: int) -> None:
    times = [peer["wall"] for peer in interleave({"first": first, "second": second}, rounds).values()]
    extra = statistics.median(a - b for a, b in zip(*times, strict=True))
    print(f"{label}: {extra:+.2f} s on {statistics.median(times[1]):.2f} s", flush=True)


if __name__ == "__main__":
    difference("import, against SB3", partial(run, OURS), partial(run, STOCK), 3)
    for steps in (200, 1000, 5000):
        ours, stock = (partial(run, start + SHORT.format(steps)) for start in (OURS, STOCK))
        difference(f"a process that learns {steps} steps, against SB3", ours, stock, 3)
    ours, stock = (partial(run_zoo, algo) for algo in ("ddqn", "dqn"))
    difference("the zoo's command for 5000 steps, against its dqn on the same settings", ours, stock, 3)
    code = OURS + SHORT.format(200)
    difference("an empty kernel cache, against a warm one", partial(run_cold, code), partial(run, code), 1)
    ratios = []
    for _ in range(3):
        (alone,), pair = run(OURS + LONG), run(OURS + LONG, copies=2)
        ratios.append(max(map(float, pair)) / float(alone))
    print(f"two runs side by side take {statistics.median(ratios):.2f}x the time of one")
