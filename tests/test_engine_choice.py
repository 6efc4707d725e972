"""Which engine runs, and that torch and the dense engine see one set of numbers."""

import copy
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from stable_baselines3.common.buffers import ReplayBuffer
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor
from torch import nn
from toys import DICT, ENGINES, IMAGE, VARIANTS, VECTOR, Each, NoiseEnv, scripted, small, weights

from sb3_double_dueling import DoubleDQN, DuelingDoubleDQN
from sb3_double_dueling.algorithms import options
from sb3_double_dueling.engines import torch_engine
from sb3_double_dueling.engines.dense import tape

STATES = np.random.default_rng(0).uniform(-1, 1, (9, 5)).astype(np.float32)


def torch_q(model, states=STATES):
    return model.q_net(th.as_tensor(states)).detach().numpy()


def first_layer(model):
    return model.q_net.q_net[0]


OBSTACLES = {
    "forward hook": lambda m: first_layer(m).register_forward_hook(lambda _, __, out: 2 * out),
    "pre-hook": lambda m: m.q_net.register_forward_pre_hook(lambda _, given: -given[0]),
    "target hook": lambda m: m.q_net_target.register_forward_hook(lambda _, __, out: out + 1),
    "gradient hook": lambda m: first_layer(m).weight.register_hook(lambda gradient: -gradient),
    "replaced forward": lambda m: setattr(m.q_net.q_net[1], "forward", th.sin),
    "another module": lambda m: m.q_net.q_net.__setitem__(1, nn.LogSigmoid()),
    "optimizer option": lambda m: m.policy.optimizer.param_groups[0].update(maximize=True),
    "optimizer hook": lambda m: m.policy.optimizer.register_step_pre_hook(lambda optimizer, *_: optimizer.zero_grad()),
    "another optimizer": lambda m: setattr(m.policy, "optimizer", th.optim.SGD(m.q_net.parameters(), 0.1)),
}
EDITS = {
    "in place": lambda m: first_layer(m).weight.data.mul_(0.5),
    "new memory": lambda m: m.policy.load_from_vector(0.5 * weights(m)),
    "set_parameters": lambda m: m.set_parameters(copy.deepcopy(m.get_parameters())),
    "fresh optimizer": lambda m: setattr(m.policy, "optimizer", th.optim.Adam(m.q_net.parameters(), eps=1e-3)),
    "cleared state": lambda m: m.policy.optimizer.state.clear(),
    "new moment": lambda m: m.policy.optimizer.state[first_layer(m).bias].update(exp_avg=th.ones(64) / 100),
    "new activation": lambda m: m.q_net.q_net.__setitem__(1, nn.Tanh()),
    "frozen parameter": lambda m: first_layer(m).weight.requires_grad_(False),
    "new betas": lambda m: m.policy.optimizer.param_groups[0].update(betas=(0.1, 0.5)),
}


@pytest.mark.parametrize("name", OBSTACLES | EDITS)
def test_a_change_between_updates_has_the_effect_that_it_has_in_torch(name):
    settings = {"learning_rate": 0.01, "policy_kwargs": {"optimizer_kwargs": {"eps": 1e-3}}}
    dense, reference = scripted(DoubleDQN, **settings), scripted(DoubleDQN, engine="torch", **settings)
    for model in (dense, reference):
        model.train(2, 16)
        (OBSTACLES | EDITS)[name](model)
        np.testing.assert_allclose(model.predict_q(STATES), torch_q(model), atol=1e-5)
        model.train(2, 16)
    assert dense.engine.name == ("torch" if name in OBSTACLES else "dense")
    np.testing.assert_allclose(weights(dense), weights(reference), atol=1e-5)


def test_a_layer_added_to_an_empty_trunk_is_used():
    model = small(DuelingDoubleDQN, policy_kwargs={"net_arch": []}).learn(20)
    model.q_net.trunk.append(nn.Tanh())
    np.testing.assert_allclose(model.predict_q(STATES), torch_q(model), atol=1e-5)


def test_the_dense_engine_returns_when_the_obstacle_is_gone():
    model = small()
    with OBSTACLES["forward hook"](model):
        assert "hook" in model.learn(20).engine.reason
    assert model.learn(20).engine.name == "dense"


@pytest.mark.parametrize("engine", ENGINES)
def test_an_overridden_target_gets_tensors_and_its_shape_is_checked(engine):
    class Myopic(DoubleDQN):
        def compute_target(self, batch, networks):
            assert all(th.is_tensor(x) for x in (*batch[:5], *networks.online_and_target_q(batch.observations)))
            return th.full(self.target_shape, 3.0)

    Myopic.target_shape = (8,)
    model = small(Myopic, engine=engine, learning_rate=0.01).learn(600)
    assert model.predict_q(STATES) == pytest.approx(3, abs=0.5)
    Myopic.target_shape = (8, 1)
    with pytest.raises(ValueError, match=r"shape \(8,\)"):
        model.learn(20)


@pytest.mark.parametrize("tau", [0, 0.3, 1])
@pytest.mark.parametrize("engine", ENGINES)
def test_the_target_network_follows_by_tau(engine, tau):
    model = scripted(DoubleDQN, engine=engine)
    online, target = model.q_net.parameters_to_vector(), model.q_net_target.parameters_to_vector()
    model.engine.update_target(tau)
    np.testing.assert_allclose(model.q_net_target.parameters_to_vector(), tau * online + (1 - tau) * target, atol=1e-6)


def test_a_copy_of_a_model_trains_its_own_weights():
    model = scripted(DoubleDQN)
    model.train(1, 8)
    before, clone = weights(model), copy.deepcopy(model)
    clone.train(1, 8)
    assert np.array_equal(weights(model), before)
    model.train(1, 8)
    assert np.array_equal(weights(model), weights(clone))


@pytest.mark.parametrize("count", [0, 1, 5, 1024, 2500])
def test_any_number_of_observations_can_be_predicted(count):
    model, states = scripted(DuelingDoubleDQN), np.random.default_rng(0).normal(size=(count, 5))
    np.testing.assert_allclose(model.predict_q(states), torch_q(model, states), atol=1e-4)


def test_threads_neither_mix_up_predictions_nor_change_training(monkeypatch):
    monkeypatch.setattr(tape, "WORK_PER_THREAD", 1)
    monkeypatch.setattr(th, "get_num_threads", lambda: 3)
    models = [scripted(DoubleDQN) for _ in range(4)]
    states = np.random.default_rng(0).normal(size=(300, 64, 5))
    with ThreadPoolExecutor(3) as pool:
        np.testing.assert_allclose(
            list(pool.map(models[0].predict_q, states)), [torch_q(models[0], s) for s in states], atol=1e-4
        )
        list(pool.map(lambda model: model.train(10, 64), models[1:]))
    models[0].train(10, 64)
    assert all(np.array_equal(weights(model), weights(models[0])) for model in models)


def test_an_observation_outside_a_discrete_space_is_refused():
    model = small(env=NoiseEnv(spaces.Discrete(4)))
    for state in (-1, 4):
        with pytest.raises(ValueError, match=f"observation {state} is outside"):
            model.predict_q(state)


class Normalizing(BaseFeaturesExtractor):
    def __init__(self, space):
        super().__init__(space, 8)
        self.layers = nn.Sequential(nn.Linear(5, 8), nn.BatchNorm1d(8), nn.Dropout(0.5))

    def forward(self, observations):
        return self.layers(observations)


@pytest.mark.parametrize("variant", VARIANTS)
def test_only_the_learning_pass_moves_batch_statistics(variant):
    model = small(variant, policy_kwargs={"features_extractor_class": Normalizing}, target_update_interval=5)
    model.learn(60, Each(lambda model: model.predict_q(STATES)))
    online, target = (net.features_extractor.layers[1] for net in (model.q_net, model.q_net_target))
    assert online.num_batches_tracked == model._n_updates > 0
    assert target.num_batches_tracked == 0 and target.running_mean.any()
    assert np.array_equal(model.predict_q(STATES), model.predict_q(STATES))


def test_bf16_is_refused_without_the_hardware(monkeypatch):
    monkeypatch.setattr(options, "has_bf16", lambda device: False)
    with pytest.raises(ValueError, match=r"bfloat16.*fp32"):
        small(precision="bf16")


@pytest.mark.parametrize("variant", [DoubleDQN, DuelingDoubleDQN])
def test_bf16_is_close_to_fp32_and_keeps_fp32_weights_and_targets(variant, monkeypatch, tmp_path):
    full = scripted(variant, IMAGE)
    with monkeypatch.context() as patch:  # torch emulates what the CPU lacks
        for module in (options, torch_engine):
            patch.setattr(module, "has_bf16", lambda device: True)
        with pytest.warns(UserWarning, match="for GPUs"):
            half, dtypes = scripted(variant, IMAGE, precision="bf16"), []
        half.q_net.features_extractor.register_forward_hook(lambda _, __, out: dtypes.append(out.dtype))
        for model in (full, half):
            model.train(1, 8)
        assert half.engine.target(th.zeros(1, *IMAGE.shape)).dtype == th.float32
    assert set(dtypes) == {th.bfloat16} and {p.dtype for p in half.policy.parameters()} == {th.float32}
    np.testing.assert_allclose(half.update_statistics, full.update_statistics, atol=0.03, rtol=0.03)
    gradients = [th.cat([p.grad.ravel() for p in model.q_net.parameters()]) for model in (full, half)]
    assert th.cosine_similarity(*gradients, dim=0) > 0.98
    half.save(tmp_path / "half")
    assert variant.load(tmp_path / "half").predict_q(IMAGE.sample()).shape == (3,)


def test_importing_loads_neither_numba_nor_the_zoo_and_no_cache_folder_is_needed(tmp_path):
    script = """
import sys
from sb3_double_dueling import DoubleDQN, TargetQCallback
assert not {"numba", "rl_zoo3", "ray", "matplotlib"} & set(sys.modules), "heavy import"
from sb3_double_dueling.replay.priorities import Priorities, _fill
priorities = Priorities(4, 1)
priorities.add(0, 2)
assert priorities.values.tolist() == [1, 1, 0, 0] and _fill.stats.cache_path is None
"""
    # With only the notebook locator, Numba finds nowhere to write, as in a read-only install without a home.
    environment = os.environ | {"NUMBA_CACHE_LOCATOR_CLASSES": "IPythonCacheLocator"}
    subprocess.run([sys.executable, "-c", script], check=True, cwd=tmp_path, env=environment)


def test_a_warm_cache_does_not_load_the_compiler():
    small().learn(20)
    script = """
import sys
from sb3_double_dueling import DoubleDQN
assert DoubleDQN("MlpPolicy", "CartPole-v1").learn(120).engine.name == "dense"
assert "numba.np.linalg" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", script], check=True)


def test_gradients_can_be_read_after_zero_grad():
    model = scripted(DoubleDQN)
    model.train(1, 8)
    model.policy.optimizer.zero_grad()
    model.train(1, 8)
    assert all(parameter.grad.any() for parameter in model.q_net.parameters())


def test_a_custom_buffer_may_turn_images_into_floats():
    class Noisy(ReplayBuffer):
        def sample(self, *args, **kwargs):
            samples = super().sample(*args, **kwargs)
            return samples._replace(observations=samples.observations - 0.5)

    options = {"replay_buffer_class": Noisy, "policy_kwargs": {"optimizer_kwargs": {"eps": 1e-3}}}
    dense, reference = (small(env=NoiseEnv(IMAGE), engine=engine, **options).learn(20) for engine in ENGINES)
    np.testing.assert_allclose(weights(dense), weights(reference), atol=1e-5)


def test_the_dense_engine_is_refused_with_the_reason_where_it_was_asked_for():
    with pytest.raises(ValueError, match=r"engine='dense'.*optimizer"):
        small(engine="dense", policy_kwargs={"optimizer_class": th.optim.SGD})
    model = small(engine="dense")
    assert model.engine.reason is None
    OBSTACLES["forward hook"](model)
    with pytest.raises(ValueError, match=r"engine='dense'.*hook"):
        model.learn(20)
    model.engine = "auto"
    assert model.learn(20).engine.name == "torch"


def test_the_engine_option_is_saved_and_can_be_changed_on_loading(tmp_path):
    small(engine="torch").save(tmp_path / "model")
    assert DoubleDQN.load(tmp_path / "model").engine.reason == "engine='torch'"
    assert DoubleDQN.load(tmp_path / "model", engine="auto").engine.name == "dense"


@pytest.mark.parametrize("space", [VECTOR, DICT, IMAGE])
def test_a_target_of_ones_own_learns_the_same_on_both_engines(space):
    class Smoothed(DoubleDQN):
        def compute_target(self, batch, networks):
            states = batch.next_observations
            states = states if isinstance(states, dict) else states.flip(-1) / 2
            weights = networks.online_q(states).double().softmax(1)
            return batch.rewards + batch.discounts * (weights * networks.target_q(states)).sum(1)

    options = {"prioritized_replay": True, "policy_kwargs": {"optimizer_kwargs": {"eps": 1e-3}}}
    dense, reference = (small(Smoothed, NoiseEnv(space), engine=engine, **options).learn(40) for engine in ENGINES)
    np.testing.assert_allclose(weights(dense), weights(reference), atol=1e-5)


def test_no_helper_thread_is_in_compiled_code_when_python_exits():
    script = """
import atexit, threading, torch

def look():  # registered first, so it runs last
    (helper,) = [thread for thread in threading.enumerate() if thread.name == "dense-engine"]
    model.train(1, 1024)  # still works, without the helper
    print(helper.working.locked())

atexit.register(look)
torch.set_num_threads(2)
from sb3_double_dueling import DoubleDQN
model = DoubleDQN("MlpPolicy", "CartPole-v1", batch_size=1024).learn(120)
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True, timeout=120).strip() == "True"
