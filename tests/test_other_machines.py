"""What differs on other systems, devices and versions of torch, simulated."""

import io
import subprocess
import sys
from types import SimpleNamespace

import psutil
import pytest
import torch as th
from stable_baselines3 import DQN
from toys import IMAGE, NoiseEnv, small

from sb3_double_dueling import DoubleDQN
from sb3_double_dueling.engines.dense.crew import Pace


@pytest.fixture
def gpu(monkeypatch):
    """Pretends that there is one. Gives the devices that modules were sent to."""
    moves = []
    monkeypatch.setattr(th.cuda, "is_available", lambda: True)
    monkeypatch.setattr(th.nn.Module, "to", lambda module, device: moves.append(th.device(device).type) or module)
    return moves


@pytest.mark.parametrize(
    ("options", "device"),
    [
        ({}, "cpu"),
        ({"device": "cuda"}, "cuda"),
        ({"policy_kwargs": {"net_arch": [400, 300]}, "batch_size": 64}, "cpu"),
        ({"policy_kwargs": {"net_arch": [1024, 1024]}, "batch_size": 256}, "cuda"),
        ({"policy_kwargs": {"optimizer_class": th.optim.SGD}}, "cuda"),
        ({"env": NoiseEnv(IMAGE), "batch_size": 256}, "cuda"),
    ],
)
def test_auto_keeps_small_updates_on_the_dense_engine(gpu, options, device):
    model, file = small(**options), io.BytesIO()
    assert model.device.type == model.replay_buffer.device.type == gpu[-1] == device
    assert device == "cuda" or (set(gpu) == {"cpu"} and model.learn(20).engine.name == "dense")
    model.save(file)
    assert DoubleDQN.load(file).device.type == ("cpu" if "device" in options else device)
    assert DoubleDQN.load(file, device="cpu").device.type == "cpu"


def test_auto_opens_a_stock_file_on_the_cpu(gpu):
    small(DQN, device="cpu").save(file := io.BytesIO())
    assert DoubleDQN.load(file).engine.name == "dense" and set(gpu) == {"cpu"}


@pytest.mark.parametrize(("is_mac", "is_refused"), [(True, False), (False, True)])
def test_macos_gives_up_memory_that_looks_taken(is_mac, is_refused, monkeypatch):
    monkeypatch.setattr(psutil, "MACOS", is_mac)
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(total=16 * 10**9, available=10**7))
    model = small(env=NoiseEnv(IMAGE), buffer_size=10**5)
    try:
        model.learn(10**5, lambda *_: False)
    except MemoryError:
        assert is_refused
    assert model.num_timesteps == (not is_refused)


@pytest.mark.parametrize("tick", [1e-9, 1 / 64])
@pytest.mark.parametrize(("core_share", "least", "most"), [(1, 0, 0), (0.5, 0.9, 1)])
def test_helper_threads_rest_only_on_a_shared_core_however_coarse_the_clock(tick, core_share, least, most):
    pace, shift, cpu, rested = Pace(), 0.002, 0.0, 0.0
    for _ in range(2000):
        before, cpu = cpu, cpu + core_share * shift
        rested += pace.rest_after(shift, (cpu // tick - before // tick) * tick)
    assert least <= rested / (rested + 2000 * shift) <= most


RENAMING = """
import sys, types
import torch as th
import stable_baselines3

th.optim.Adam([th.zeros(1)])  # loads the rest of torch

class Renamed(types.ModuleType):
    def __getattribute__(self, name):
        if name.startswith("_global_") and not sys._getframe(1).f_globals["__name__"].startswith("torch"):
            raise AttributeError(name)
        return super().__getattribute__(name)

for name in ("torch.optim.optimizer", "torch.nn.modules.module"):
    sys.modules[name].__class__ = Renamed

from sb3_double_dueling import DuelingDoubleDQN
model = DuelingDoubleDQN("MlpPolicy", "CartPole-v1").learn(120)
assert model._n_updates == 5 and "version of torch" in model.engine.reason, model.engine.reason
"""


def test_the_torch_engine_runs_when_torch_renames_its_private_names():
    subprocess.run([sys.executable, "-c", RENAMING], check=True)


CTRL_C = """
import signal, sys
from sb3_double_dueling import DoubleDQN

class Impatient:
    "Presses Ctrl-C at each of Numba's imports."
    presses = 0
    def find_spec(self, name, *_):
        if name.startswith(("numba.", "llvmlite.")):
            Impatient.presses += 1
            signal.raise_signal(signal.SIGINT)

signal.signal(signal.SIGINT, signal.default_int_handler)
model, n_interrupts = DoubleDQN("MlpPolicy", "CartPole-v1"), 0
sys.meta_path.insert(0, Impatient())
while not model._n_updates:
    try:
        model.learn(120)
    except KeyboardInterrupt:
        n_interrupts += 1
        assert n_interrupts < 10
assert n_interrupts and Impatient.presses > 50 and model.engine.name == "dense"
"""


def test_ctrl_c_while_numba_loads_leaves_python_usable():
    small().learn(20)
    subprocess.run([sys.executable, "-c", CTRL_C], check=True)
