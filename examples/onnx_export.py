"""Export trained Q-networks to ONNX, and check them with onnxruntime. Needs `pip install onnxscript onnxruntime`."""

import sys

import gymnasium as gym
import numpy as np
import onnxruntime
import torch as th

from sb3_double_dueling import DuelingDoubleDQN


def export(model, path):
    """The file has an input for each entry of a Dict, under the entry's name, or else one named "observations"."""
    sample = model.replay_buffer.sample(100).observations
    is_dict = isinstance(sample, dict)
    inputs, batch = sample if is_dict else {"observations": sample}, {0: th.export.Dim.DYNAMIC}

    # `q_net` includes SB3's preprocessing, such as scaling images, but no env wrapper and no VecNormalize.
    th.onnx.export(
        model.q_net.eval(),
        (sample, {}),  # torch takes a dict in the last place for keyword arguments
        path,
        input_names=list(inputs),
        output_names=["q_values"],
        dynamic_shapes=[dict.fromkeys(inputs, batch) if is_dict else batch],
        dynamo=True,
        external_data=False,
    )

    arrays = {name: tensor[:10].numpy() for name, tensor in inputs.items()}
    (q_values,) = onnxruntime.InferenceSession(path).run(None, arrays)
    expected = model.predict_q(arrays if is_dict else arrays["observations"])
    np.testing.assert_allclose(q_values, expected, atol=1e-4, rtol=1e-4)
    print(f"Wrote {path}. Its Q-values match; the first actions are {q_values.argmax(1)}")


steps = int(sys.argv[1]) if len(sys.argv) > 1 else 20_000
options = {"layer_norm": True, "device": "cpu", "seed": 0}
export(DuelingDoubleDQN("MlpPolicy", "CartPole-v1", **options).learn(steps), "q_net.onnx")

env = gym.wrappers.TimeAwareObservation(gym.make("CartPole-v1"), flatten=False)  # a Dict of "obs" and "time"
export(DuelingDoubleDQN("MultiInputPolicy", env, scale_observations=True, **options).learn(steps), "cartpole_dict.onnx")
