"""Export a trained Q-network to ONNX, and check it with onnxruntime. Needs `pip install onnxscript onnxruntime`."""

import sys

import numpy as np
import onnxruntime
import torch as th

from sb3_double_dueling import DuelingDoubleDQN

steps = int(sys.argv[1]) if len(sys.argv) > 1 else 20_000
model = DuelingDoubleDQN("MlpPolicy", "CartPole-v1", layer_norm=True, device="cpu", seed=0).learn(steps)
observations = model.replay_buffer.sample(100).observations

# `q_net` includes SB3's preprocessing, such as scaling images, but no env wrapper and no VecNormalize.
th.onnx.export(
    model.q_net.eval(),
    (observations[:2],),
    "q_net.onnx",
    input_names=["observations"],
    output_names=["q_values"],
    dynamic_shapes=[{0: "batch"}],
    dynamo=True,
    external_data=False,
)

(q_values,) = onnxruntime.InferenceSession("q_net.onnx").run(None, {"observations": observations.numpy()})
np.testing.assert_allclose(q_values, model.predict_q(observations.numpy()), atol=1e-4, rtol=1e-4)
print(f"Wrote q_net.onnx. Its Q-values match; the first actions are {q_values.argmax(1)[:10]}")
