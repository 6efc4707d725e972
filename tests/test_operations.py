"""Each operation of the dense engine, and random graphs of them, against autograd."""

import copy
import runpy
from pathlib import Path

import numpy as np
import pytest
import torch as th
import torch.nn.functional as F
from guards import guarded
from gymnasium import spaces
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from stable_baselines3.dqn.policies import DQNPolicy
from torch import nn

from sb3_double_dueling.common.arrays import map_observations
from sb3_double_dueling.engines import optimizers
from sb3_double_dueling.engines.dense.engine import DenseEngine

NETWORKS = runpy.run_path(Path(__file__).parents[1] / "benchmarks/networks.py")["NETWORKS"]
IMAGES, SEQUENCES, VECTORS = 4, 3, 2


class Apply(nn.Module):
    """``function(x, *parts)``, where each part is a module or a parameter."""

    def __init__(self, function, *parts):
        super().__init__()
        self.function, self.parts = function, nn.ParameterList(parts)

    def forward(self, x):
        return self.function(x, *self.parts)


def parameter(*shape):
    return nn.Parameter(th.randn(shape))


def frozen(module):
    return module.requires_grad_(False)


def without_gradient(x, layer):
    with th.no_grad():
        side = layer(x).tanh()
    return side + layer(x)


def in_place(x):
    y = x * 2
    y += x
    y /= 3
    return y.sub_(0.1).tanh_()


def attend(x, query, key):
    return (query(x) @ key(x).transpose(1, 2) / 3).softmax(-1) @ x


ACTIVATIONS = [nn.ReLU, nn.LeakyReLU, nn.ELU, nn.SELU, nn.SiLU, nn.Mish, nn.Hardswish, nn.ReLU6, nn.Hardtanh]
#: Each makes a layer for inputs of the shape ``s``, without the batch axis. ``pick`` chooses one of its arguments.
ANY_RANK = {
    "activation": lambda s, pick: nn.Sequential(Apply(lambda x: 3 * x), pick(*ACTIVATIONS)(inplace=pick(False, True))),
    "relu": lambda s, pick: Apply(pick(th.relu, F.relu, th.Tensor.relu)),
    "smooth": lambda s, pick: pick(
        nn.Tanh(), nn.Sigmoid(), nn.GELU(), nn.GELU("tanh"), nn.Softplus(2, 3), nn.Softsign()
    ),
    "settings": lambda s, pick: pick(nn.LeakyReLU(0.3), nn.ELU(0.5), nn.Dropout(0), nn.Identity()),
    "prelu": lambda s, pick: nn.Sequential(nn.PReLU(pick(1, s[0])), Apply(lambda x: x + F.hardsigmoid(4 * x))),
    "numpy's names": lambda s, pick: Apply(lambda x: th.hstack([x, x.mean(axis=1, keepdims=True)])),
    "linear": lambda s, pick: nn.Linear(s[-1], pick(1, 5, 16, 33, 70), bias=pick(True, False)),
    "matrix": lambda s, pick: Apply(lambda x, w: x @ w / 4, parameter(s[-1], pick(3, 40))),
    "residual": lambda s, pick: Apply(lambda x, f: x + f(F.relu(x)), nn.Linear(s[-1], s[-1])),
    "twice": lambda s, pick: Apply(lambda x, f: f(th.tanh(f(x))) - x, nn.Linear(s[-1], s[-1])),
    "gate": lambda s, pick: Apply(lambda x, f: x * f(x).sigmoid(), nn.Linear(s[-1], pick(1, s[-1]))),
    "frozen": lambda s, pick: frozen(nn.Linear(s[-1], 9)),
    "unused": lambda s, pick: Apply(lambda x, f: [f(x), x][1], nn.Linear(s[-1], 2)),
    "detached": lambda s, pick: Apply(lambda x, f: f(x).detach() + x, nn.Linear(s[-1], s[-1])),
    "no_grad": lambda s, pick: Apply(without_gradient, nn.Linear(s[-1], 6)),
    "in place": lambda s, pick: Apply(in_place),
    "constants": lambda s, pick: Apply(lambda x: (1 - x) / 3 + -x * th.arange(x.size(-1)) / 50 + th.ones_like(x)),
    "broadcast": lambda s, pick: Apply(lambda x, w, b: th.addcmul(b, w, x), parameter(*s[:-1], 1), parameter(s[-1])),
    "quotient": lambda s, pick: Apply(lambda x: x / (x.pow(2).mean(1, keepdim=True) + 1).sqrt() + 1 / (2 + x.abs())),
    "clamp": lambda s, pick: Apply(lambda x: x.clamp(max=0.7).exp() + th.clip(x, -0.3, 0.2) * (x * x + 1).rsqrt()),
    "centre": lambda s, pick: Apply(lambda x: x - 0.5 * x.mean(dim=-1, keepdim=True) + x.sum(1).unsqueeze(1) / 40),
    "layer norm": lambda s, pick: nn.LayerNorm(pick(s[-1:], s), 0.1, pick(True, False), pick(True, False)),
    "rms norm": lambda s, pick: nn.RMSNorm(s[-1], 0.1, pick(True, False)),
    "group norm": lambda s, pick: nn.GroupNorm(pick(1, *[n for n in (2, 3) if s[0] % n == 0]), s[0], 0.1),
    "softmax": lambda s, pick: nn.Softmax(pick(1, -1)),
    "cat": lambda s, pick: Apply(lambda x, d: th.cat([x, x.tanh()], d), pick(1, -1)),
    "stack": lambda s, pick: Apply(lambda x: th.stack((x, x * x), dim=2).mean(2)),
    "slices": lambda s, pick: Apply(lambda x: x[:, ::2, ...] + x[:, :1] * x[:, -1, None]),
    "chunk": lambda s, pick: Apply(lambda x: x.chunk(2, -1)[0].relu() + x.split(1, dim=-1)[-1]),
    "transpose": lambda s, pick: Apply(lambda x: x.transpose(1, -1).contiguous()),
    "token": lambda s, pick: Apply(lambda x, t: th.cat([t.expand(len(x), *t.shape), x], 1), parameter(1, *s[1:])),
    "pad": lambda s, pick: Apply(lambda x: F.pad(x, (1, 2), value=0.5)),
}


def convolution(s, pick):
    kind, size = (nn.Conv1d, nn.Conv2d)[len(s) - 2], [min(pick(1, 2, 3, 4), length) for length in s[1:]]
    options = pick({"stride": pick(1, 2, 3), "padding": pick(0, 1, 2)}, {"padding": "same", "dilation": pick(1, 2)})
    return kind(s[0], pick(1, 3, 16, 20, 32, 70), size, bias=pick(True, False), **options)


def pooling(s, pick):
    size, suffix = min(pick(2, 3), *s[1:]), f"Pool{len(s) - 1}d"
    window = size, pick(None, 1, 2), pick(0, size // 2)
    return pick(
        getattr(nn, f"Max{suffix}")(*window, ceil_mode=pick(False, True)),
        getattr(nn, f"Avg{suffix}")(*window, ceil_mode=pick(False, True), count_include_pad=pick(False, True)),
        getattr(nn, f"Adaptive{pick('Max', 'Avg')}{suffix}")(pick(1, 2, 5)),
    )


SPATIAL = {"convolution": convolution, "pooling": pooling, "flatten": lambda s, pick: nn.Flatten(pick(1, 2))}
LAYERS = {
    VECTORS: ANY_RANK
    | {
        "unflatten": lambda s, pick: Apply(lambda x: x.view(x.shape[0], 1, -1)),
        "max": lambda s, pick: Apply(lambda x: x - x.max(-1, keepdim=True).values),
    },
    SEQUENCES: ANY_RANK
    | SPATIAL
    | {
        "attention": lambda s, pick: Apply(attend, nn.Linear(s[1], 20), nn.Linear(s[1], 20)),
        "max": lambda s, pick: Apply(lambda x, d, keep: x.max(d, keep)[0], pick(1, 2, -1), pick(False, True)),
        "shared matrix": lambda s, pick: Apply(lambda x, w: w @ x, parameter(4, s[0])),
        "fused attention": lambda s, pick: Apply(lambda x: F.scaled_dot_product_attention(x, x.tanh(), x)),
        "transformer": lambda s, pick: nn.Sequential(
            nn.Linear(s[1], 12), nn.TransformerEncoderLayer(12, pick(1, 3), 9, 0, batch_first=True)
        ),
    },
    IMAGES: ANY_RANK | SPATIAL | {"permute": lambda s, pick: Apply(lambda x: x.permute(0, 2, 3, 1))},
}
SPACES = {
    VECTORS: [spaces.Box(-1, 1, (7,)), spaces.Box(-1, 1, (66,), np.float64)],
    SEQUENCES: [spaces.Box(-1, 1, (5, 12)), spaces.Box(0, 3, (18, 4), np.uint8)],
    IMAGES: [spaces.Box(0, 255, (3, 9, 7), np.uint8), spaces.Box(-1, 1, (17, 5, 6))],
}


def sample(space, count, seed=0):
    if isinstance(space, spaces.Dict):
        return {key: sample(part, count, seed) for key, part in space.items()}
    space.seed(seed)
    return np.stack([space.sample() for _ in range(count)])


def policy_with(space, extractor, **options):
    optimizer = {"optimizer_kwargs": {"eps": 1e-2}, "net_arch": []}
    return DQNPolicy(
        space, spaces.Discrete(3), lambda _: 1e-2, features_extractor_class=extractor, **optimizer | options
    )


def policy_of(space, network):
    """A policy whose extractor is a copy of this network."""

    def extractor(space):
        result = nn.Sequential(copy.deepcopy(network), nn.Flatten())
        result.features_dim = result(map_observations(lambda x: th.tensor(x).float(), sample(space, 2))).shape[1]
        return result

    return policy_with(space, extractor)


def assert_close(ours, theirs, name, floor=1e-6):
    ours, theirs = (th.as_tensor(each).detach() for each in (ours, theirs))
    th.testing.assert_close(ours, theirs, rtol=1e-3, atol=3e-4 * float(theirs.abs().max()) + floor, msg=name.__add__)


def assert_agrees_with_autograd(policy, batch_size, threads, n_steps=2):
    reference = copy.deepcopy(policy)
    with pytest.MonkeyPatch.context() as patch, guarded() as allocate:
        patch.setattr(th, "get_num_threads", lambda: threads)
        states = optimizers.state_of(policy.optimizer, [p for p in policy.q_net.parameters() if p.requires_grad])
        for tensor in [*policy.parameters(), *(each for state in states.values() for each in state.values())]:
            tensor.data = th.from_numpy(allocate(*tensor.shape)).copy_(tensor.data)
        engine = DenseEngine(policy)
        for step in range(n_steps):
            observations = sample(policy.observation_space, batch_size, step)
            d_outputs = np.random.default_rng(step).normal(size=(batch_size, 3)).astype(np.float32)
            expected = reference.q_net(map_observations(th.tensor, observations))
            assert_close(engine.online_and_target(observations)[0], expected, "prediction: ", 1e-5)
            assert_close(engine.forward(observations), expected, "outputs: ", 1e-5)
            engine.step(d_outputs, 1.0)
            reference.optimizer.zero_grad()
            expected.backward(th.tensor(d_outputs))
            nn.utils.clip_grad_norm_(reference.parameters(), 1.0)
            reference.optimizer.step()
            for (name, ours), theirs in zip(policy.named_parameters(), reference.parameters(), strict=True):
                assert (ours.grad is None) == (theirs.grad is None), name
                if theirs.grad is not None:
                    assert_close(ours.grad, theirs.grad, f"gradient of {name}: ")
                assert_close(ours, theirs, f"{name}: ", 1e-5)
            assert engine.can_learn()


def build(space, names, pick):
    """Layers one after another. A name that does not suit the shape at its place is left out."""
    layers, x = [], th.zeros(2, *space.shape)
    for name in names:
        if name in LAYERS[x.ndim] and x.numel() < 8000:
            layers.append(LAYERS[x.ndim][name](x.shape[1:], pick))
            x = layers[-1](x).detach()
    return nn.Sequential(*layers)


def seeded_pick(seed):
    generator = np.random.default_rng(seed)
    th.manual_seed(seed)
    return lambda *choices: choices[generator.integers(len(choices))]


CASES = [
    (rank, name) for rank, layers in LAYERS.items() for name in layers if rank != SEQUENCES or name not in ANY_RANK
]


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize(("rank", "name"), CASES)
def test_each_layer_after_one_that_learns(rank, name):
    for seed in range({"convolution": 12, "pooling": 16, "activation": 10, "smooth": 6, "max": 6}.get(name, 1)):
        pick = seeded_pick(seed + rank)
        space, before = pick(*SPACES[rank]), "convolution" if rank == IMAGES else "linear"
        assert_agrees_with_autograd(policy_of(space, build(space, [before, name], pick)), pick(1, 6, 19), pick(1, 2, 3))


NAMES = sorted({name for layers in LAYERS.values() for name in layers}) + ["relu", "convolution", "linear"] * 5


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@settings(max_examples=120, phases=[Phase.generate])
@given(st.lists(st.sampled_from(NAMES), min_size=2, max_size=7), st.integers(0, 10**6), st.integers(1, 3))
def test_random_graphs(names, seed, threads):
    pick = seeded_pick(seed)
    space = pick(*SPACES[pick(*SPACES)])
    assert_agrees_with_autograd(policy_of(space, build(space, names, pick)), pick(1, 2, 5, 16, 35), threads)


@pytest.mark.parametrize("threads", [1, 2, 3])
@pytest.mark.parametrize("kernel", [(8, 8), (4, 12), (5, 8)])
def test_strided_convolutions_on_frames(kernel, threads):
    th.manual_seed(0)
    layers = nn.Conv2d(2, 32, kernel, 4, bias=threads > 1), nn.ReLU(), nn.Conv2d(32, 5, 2, 2), nn.Tanh()
    assert_agrees_with_autograd(
        policy_of(spaces.Box(0, 255, (2, 22, 27), np.uint8), nn.Sequential(*layers)), 7, threads
    )


@pytest.mark.parametrize("dtype", [np.uint8, np.int64, np.float32])
@pytest.mark.parametrize("padding", [None, 2])
def test_embeddings_in_a_dict(dtype, padding):
    def forward(x, embedding, convolution):
        cells = embedding(x["grid"].int() + th.tensor([0, 5, 0])).permute(0, 3, 1, 2)
        kinds = F.one_hot(x["grid"][:, 0, 0].to(th.int64), 5).float()
        return th.cat([convolution(cells).flatten(1), kinds, x["vector"]], dim=-1)

    th.manual_seed(0)
    space = spaces.Dict(grid=spaces.Box(0, 4, (4, 3), dtype), vector=spaces.Box(-1, 1, (2,)))
    policy = policy_of(space, Apply(forward, nn.Embedding(10, 19, padding), nn.Conv2d(19, 4, 2)))
    assert_agrees_with_autograd(policy, 9, 2)
    engine, observations = DenseEngine(policy), sample(space, 2)
    expected = engine.online(observations)
    with pytest.raises(IndexError):
        engine.online(observations | {"grid": observations["grid"] + 9})
    assert np.array_equal(engine.online(observations), expected)


@pytest.mark.parametrize("name", NETWORKS)
def test_networks_as_people_write_them(name):
    th.manual_seed(0)
    assert_agrees_with_autograd(policy_with(*NETWORKS[name]), 3, 2, n_steps=1)


@pytest.mark.parametrize(
    "function",
    [
        F.relu,
        F.leaky_relu,
        F.elu,
        F.selu,
        F.silu,
        F.mish,
        F.gelu,
        F.softplus,
        F.hardswish,
        th.tanh,
        th.sigmoid,
        F.relu6,
        F.softsign,
    ],
)
def test_activations_are_exact_from_tiny_to_huge_and_keep_nan(function):
    sizes = np.logspace(-12, 12, 500, dtype=np.float32)
    states = np.concatenate([-sizes, sizes, np.linspace(-12, 12, 999, dtype=np.float32), [np.float32("nan")]])[:, None]
    policy = policy_of(spaces.Box(-1, 1, (1,)), Apply(function))
    policy.q_net.q_net[0].weight.data.fill_(1), policy.q_net.q_net[0].bias.data.fill_(0)
    expected = function(th.tensor(states).double())
    absolute = 1e-6 if function is F.gelu else 1e-24
    np.testing.assert_allclose(DenseEngine(policy).online(states)[:, :1], expected, rtol=3e-6, atol=absolute)
