"""The update against a textbook one, against stock SB3, and engine against engine."""

import copy

import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from hypothesis import assume, currently_in_test_context, given, settings
from hypothesis import strategies as st
from stable_baselines3 import DQN
from stable_baselines3.common.sb2_compat.rmsprop_tf_like import RMSpropTFLike
from torch import nn
from toys import DICT, ENGINES, IMAGE, VARIANTS, VECTOR, scripted, weights

from sb3_double_dueling import DoubleDQN, DuelingDoubleDQN, VanillaDQN, learning_rule
from sb3_double_dueling.engines.dense import tape

ACTIVATIONS = [nn.ReLU, nn.LeakyReLU, nn.ELU, nn.Tanh, nn.Sigmoid, nn.SiLU, nn.GELU]
SPACES = [
    VECTOR,
    spaces.Box(-1, 1, (7, 13), np.float64),
    spaces.Box(0, 255, (2, 5, 5), np.uint8),
    spaces.Discrete(70),
    spaces.MultiDiscrete([3, 30]),
    spaces.MultiBinary(6),
    DICT,
]
# A large eps keeps Adam from blowing up the rounding of gradients that are nearly zero.
optimizers = st.one_of(
    st.fixed_dictionaries(
        {
            "optimizer_class": st.just(kind),
            "optimizer_kwargs": st.fixed_dictionaries(
                {"eps": st.just(eps)}, optional=own | {"weight_decay": st.just(0.1)}
            ),
        }
    )
    for kind, eps, own in [
        (th.optim.Adam, 1e-3, {"betas": st.just((0.5, 0.9))}),
        (th.optim.AdamW, 1e-3, {"betas": st.just((0.5, 0.9))}),
        (th.optim.RMSprop, 1e-2, {"alpha": st.just(0.9)}),
    ]
)
widths = st.sampled_from([3, 8, 9, 31, 64, 65, 130])
networks = st.fixed_dictionaries(
    {"net_arch": st.lists(widths, max_size=3), "activation_fn": st.sampled_from(ACTIVATIONS)}
)
batch_sizes = st.sampled_from([1, 4, 5, 33, 64, 70, 260])


def assert_same_training(ours, reference, batch_size):
    def discard_at_a_kink(_, inputs):
        """Rounding decides on which side of zero such a unit falls, and so whether it has a gradient."""
        assume(not th.is_grad_enabled() or not ((inputs[0].abs() < 5e-7) & (inputs[0] != 0)).any())

    for module in reference.q_net.modules():
        if isinstance(module, nn.ReLU | nn.LeakyReLU) and currently_in_test_context():
            module.register_forward_pre_hook(discard_at_a_kink)
    for model in (ours, reference):
        model.train(1, batch_size)
    for one, other in zip(ours.q_net.parameters(), reference.q_net.parameters(), strict=True):
        th.testing.assert_close(one.grad, other.grad, rtol=1e-3, atol=1e-4 * float(other.grad.abs().max()) + 1e-6)
    for model in (ours, reference):
        model.train(2, batch_size)
    np.testing.assert_allclose(weights(ours), weights(reference), atol=2e-5, rtol=1e-4)
    losses = [model.logger.name_to_value["train/loss"] for model in (ours, reference)]
    assert losses[0] == pytest.approx(losses[1], 1e-3)


def without_kinks(model):
    """Among the units of large images, one is always within rounding of ReLU's kink. ELU's slope is continuous."""
    for stack in [module for module in model.policy.modules() if isinstance(module, nn.Sequential)]:
        for index, layer in enumerate(stack):
            stack[index] = nn.ELU() if isinstance(layer, nn.ReLU) else layer
    return model


@pytest.mark.parametrize("loss", ["huber", "mse"])
@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize("variant", VARIANTS)
def test_update_is_the_textbook_one(variant, engine, loss):
    model = scripted(variant, engine=engine, n_actions=6, loss=loss, gamma=0.9, learning_rate=0.01, max_grad_norm=0.1)
    online, target = copy.deepcopy(model.q_net).double(), copy.deepcopy(model.q_net_target).double()
    optimizer = th.optim.Adam(online.parameters(), lr=0.01)
    batch = copy.deepcopy(model.replay_buffer).sample(32)

    def q_of(network, state):
        if not variant.dueling:
            return network.q_net(state.double())
        features = network.trunk(state.double())
        advantages = network.advantage_net(features)
        return network.value_net(features) + advantages - sum(advantages) / len(advantages)

    targets, chosen, n_disagreements = [], [], 0
    for state, action, following, done, reward in zip(*batch[:5], strict=True):
        by_online, by_target = q_of(online, following).tolist(), q_of(target, following).tolist()
        n_disagreements += np.argmax(by_online) != np.argmax(by_target)
        value = by_target[np.argmax(by_online)] if issubclass(variant, DoubleDQN) else max(by_target)
        targets.append(reward.item() + (0 if done else 0.9 * value))
        chosen.append(q_of(online, state)[action.item()])
    assert n_disagreements > 8
    targets, chosen = th.tensor(targets, dtype=th.float64), th.stack(chosen)
    expected_loss = (nn.functional.huber_loss if loss == "huber" else nn.functional.mse_loss)(chosen, targets)
    expected_loss.backward()
    assert nn.utils.clip_grad_norm_(online.parameters(), 0.1) > 0.1
    optimizer.step()

    model.train(1, 32)
    for ours, textbook in zip(model.q_net.parameters(), online.parameters(), strict=True):
        th.testing.assert_close(ours.grad, textbook.grad.float(), atol=1e-6, rtol=1e-4)
        clear = textbook.grad.abs() > 1e-6
        th.testing.assert_close(ours[clear], textbook.float()[clear], atol=1e-5, rtol=1e-4)
    expected = {
        "mean_target_q": targets,
        "mean_q": chosen,
        "td_error": (chosen - targets).abs(),
        "loss": expected_loss,
    }
    for name, values in expected.items():
        assert model.logger.name_to_value[f"train/{name}"] == pytest.approx(values.mean().item(), abs=1e-5)


@settings(max_examples=40)
@given(st.sampled_from(SPACES), networks, optimizers, batch_sizes, st.booleans(), st.booleans(), st.booleans())
def test_vanilla_is_stock_dqn(space, network, optimizer, batch_size, n_step, clips, dense):
    options = {
        "space": space,
        "n_step": n_step,
        "learning_rate": 1e-3,
        "max_grad_norm": 0.1 if clips else 100,
    }
    options["policy_kwargs"] = network | optimizer
    ours = scripted(VanillaDQN, engine="dense" if dense else "torch", **options)
    assert_same_training(ours, scripted(DQN, **options), batch_size)


@settings(max_examples=80)
@given(st.data(), st.sampled_from(VARIANTS), st.sampled_from(SPACES), networks, optimizers, batch_sizes)
def test_engines_agree(data, variant, space, network, optimizer, batch_size):
    if variant.dueling:
        network["stream_arch"] = data.draw(st.lists(widths, max_size=2))
        network["trunk_gradient_scale"] = data.draw(st.sampled_from([1, 0.5]))
    options = {
        "space": space,
        "n_actions": data.draw(st.sampled_from([1, 2, 9, 70])),
        "layer_norm": data.draw(st.booleans()),
        "loss": data.draw(st.sampled_from(["huber", "mse"])),
        "max_grad_norm": data.draw(st.sampled_from([None, 0.1, 10])),
        "learning_rate": 1e-3,
        "policy_kwargs": network | optimizer,
    }
    with pytest.MonkeyPatch.context() as patch:
        threads = data.draw(st.integers(1, 3))
        patch.setattr(tape, "WORK_PER_THREAD", 1)
        patch.setattr(th, "get_num_threads", lambda: threads)
        assert_same_training(*(scripted(variant, engine=engine, **options) for engine in ENGINES), batch_size)


@pytest.mark.parametrize(
    ("variant", "shape", "batch_size", "threads", "options"),
    [
        (DoubleDQN, (4, 84, 84), 8, 2, {}),
        (DuelingDoubleDQN, (4, 84, 84), 6, 1, {}),
        (DoubleDQN, (1, 36, 36), 1, 1, {"layer_norm": True}),
        (DuelingDoubleDQN, (3, 45, 51), 19, 3, {"layer_norm": True}),
        (VanillaDQN, (12, 38, 36), 70, 2, {}),
        (DuelingDoubleDQN, (5,), 70, 4, {"layer_norm": True}),
    ],
)
def test_engines_agree_on_images_and_threads(variant, shape, batch_size, threads, options, monkeypatch):
    monkeypatch.setattr(tape, "WORK_PER_THREAD", 1)
    monkeypatch.setattr(th, "get_num_threads", lambda: threads)
    space = spaces.Box(0, 255, shape, np.uint8) if len(shape) == 3 else VECTOR
    options = options | {"space": space, "policy_kwargs": {"optimizer_kwargs": {"eps": 1e-3}}}
    dense, reference = (without_kinks(scripted(variant, engine=engine, **options)) for engine in ENGINES)
    assert_same_training(dense, reference, batch_size)


def test_vanilla_is_stock_dqn_on_images():
    options = {"space": IMAGE, "policy_kwargs": {"optimizer_kwargs": {"eps": 1e-3}}}
    assert_same_training(scripted(VanillaDQN, engine="dense", **options), scripted(DQN, **options), 4)


@pytest.mark.parametrize(
    ("optimizer", "settings", "engine"),
    [
        (th.optim.RMSprop, {}, "dense"),
        (th.optim.RMSprop, {"momentum": 0.9}, "torch"),
        (th.optim.RMSprop, {"centered": True}, "torch"),
        (RMSpropTFLike, {}, "torch"),
        (th.optim.SGD, {}, "torch"),
    ],
)
def test_other_optimizers_match_stock_dqn(optimizer, settings, engine):
    options = {"policy_kwargs": {"optimizer_class": optimizer, "optimizer_kwargs": settings}}
    ours, stock = scripted(VanillaDQN, **options), scripted(DQN, **options)
    assert ours.engine.name == engine
    assert_same_training(ours, stock, 16)
    states = [model.policy.optimizer.state_dict()["state"] for model in (ours, stock)]
    th.testing.assert_close(*states, atol=1e-6, rtol=1e-3)


@pytest.mark.parametrize("name", learning_rule.LOSSES)
@given(st.lists(st.floats(-50, 50), min_size=1, max_size=20))
def test_each_slope_is_the_derivative_of_its_loss(name, errors):
    tensor = th.tensor(errors, dtype=th.float64, requires_grad=True)
    learning_rule.LOSSES[name](tensor)[0].sum().backward()
    np.testing.assert_allclose(learning_rule.LOSSES[name](np.array(errors))[1], tensor.grad, atol=1e-12)


def test_max_of_noise_is_biased_as_in_theorem_2_and_the_double_target_is_not():
    first, second = np.random.default_rng(0).uniform(-1, 1, (2, 50_000, 9))
    assert learning_rule.td_target(0, 1, selector=first, evaluator=first).mean() == pytest.approx(8 / 10, abs=0.01)
    assert learning_rule.td_target(0, 1, selector=second, evaluator=first).mean() == pytest.approx(0, abs=0.01)
