"""A study on a real two-node Ray cluster on loopback, which loses a node."""

import importlib.util
import os
import shutil
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

import pandas as pd
import pytest
import study_envs
from test_study_compare import arguments, record, wait_for

from sb3_double_dueling.cli import main

pytestmark = [
    pytest.mark.slow,
    pytest.mark.posix,
    pytest.mark.skipif(not importlib.util.find_spec("ray"), reason="needs Ray"),
]

CLUSTER = """
import sys
from ray._private.node import Node
from ray.cluster_utils import Cluster

# With the dashboard and usage statistics both off, this process would still ask the
# cloud providers' metadata addresses where it runs, and report that statistics are off.
assert hasattr(Node, "start_api_server")
Node.start_api_server = lambda *args, **kwargs: None

cluster = Cluster()
options = dict(num_cpus=1, node_ip_address="127.0.0.1", include_dashboard=False, no_monitor=True)
health = dict(health_check_initial_delay_ms=0, health_check_period_ms=1000, health_check_failure_threshold=3)
try:
    cluster.add_node(**options, _system_config=health)
    second = cluster.add_node(**options)
    print("address", cluster.address, flush=True)
    for line in sys.stdin:
        cluster.remove_node(second, allow_graceful=False)
finally:
    cluster.shutdown()
"""


@pytest.fixture
def cluster():
    """Gives the address, the variables that a driver needs, and a function that kills the second node."""
    with tempfile.TemporaryDirectory(prefix="ray") as home:  # Short, since it holds sockets.
        variables = os.environ | {
            "RAY_USAGE_STATS_ENABLED": "0",
            # Ray then takes loopback as its address, instead of asking for the route to a public host.
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
            "RAY_AUTH_MODE": "token",
            **dict.fromkeys(("HOME", "TMPDIR", "RAY_TMPDIR"), home),
        }
        variables.pop("RAY_ADDRESS", None)
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        with subprocess.Popen([sys.executable, "-c", CLUSTER], env=variables, cwd=home, **pipes) as process:
            address = next(line.split()[1] for line in process.stdout if line.startswith("address"))
            assert address.startswith("127.0.0.1:")
            yield address, variables, lambda: print(file=process.stdin, flush=True)


SLOW_RUN = "--algos ddqn --env-kwargs delay:0.006 --hyperparams train_freq:8 gradient_steps:8"
PROGRAM = [sys.executable, "-B", "-m", "sb3_double_dueling"]


def test_a_study_stopped_on_ray_continues_on_this_machine(cluster, tmp_path):
    address, variables, _ = cluster
    command = arguments(tmp_path, f"{SLOW_RUN} --seeds 2 --checkpoint-seconds 0.1")
    runs = [tmp_path / f"out/ddqn/Guess-v0_{seed}" for seed in (1, 2)]
    on_ray = [*PROGRAM, *command, "--ray-address", address, "--jobs", "3"]  # One worker finds no core.
    shutil.copy(study_envs.__file__, tmp_path)
    with subprocess.Popen(on_ray, cwd=tmp_path, env=variables) as driver:
        try:
            wait_for(lambda: any(tmp_path.rglob("rl_model_*_steps.zip")), driver)
            driver.send_signal(signal.SIGTERM)
            assert driver.wait(30) != 0
        finally:
            driver.kill()
    assert not list(Path(variables["TMPDIR"]).glob("sb3-double-dueling-*/*"))
    assert main(command) == 0
    assert max(record(run)["started_from"][-1] for run in runs) > 0
    assert not any(record(run).get("errors") for run in runs)


def test_a_run_moves_to_the_other_node_with_its_checkpoint(cluster, tmp_path):
    address, variables, kill_second_node = cluster
    module = Path(shutil.copy(study_envs.__file__, tmp_path))
    command = arguments(tmp_path, f"{SLOW_RUN} --seeds 3 --checkpoint-seconds 0.1 --jobs 2 --ray-address {address}")
    runs = [tmp_path / f"out/ddqn/Guess-v0_{seed}" for seed in (1, 2, 3)]

    with subprocess.Popen([*PROGRAM, *command], cwd=tmp_path, env=variables) as driver:
        try:
            wait_for(lambda: (tmp_path / "out/study.json").exists(), driver)
            module.unlink()  # The nodes have only what Ray sent them.
            (tmp_path / "settings.yml").unlink()
            wait_for(lambda: sum(any(run.glob("rl_model_*_steps.zip")) for run in runs) == 2, driver)
            kill_second_node()
            assert driver.wait(240) == 0
        finally:
            driver.kill()

    starts = sorted((record(run)["started_from"] for run in runs), key=len)
    assert starts[:2] == [[0], [0]] and 0 < starts[2][1] < 1024
    table = pd.read_csv(tmp_path / "out/runs.csv")
    assert (list(table.score), list(table.timesteps), table.n_failures.sum()) == ([5] * 3, [1024] * 3, 0)
    for run in runs:
        assert str(tmp_path) not in (run / "run.log").read_text()  # It was trained in the node's own folder.
        assert (run / "Guess-v0.zip").exists() and not list(run.glob("rl_model*"))
        assert len(pd.read_csv(run / "training.csv")) == 200
