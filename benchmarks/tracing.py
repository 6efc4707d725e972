"""What tracing adds to a model: its first action and update on a new engine, less the same once more."""

import statistics
import time

from shapes import NETWORKS, build, image, noise

from sb3_double_dueling import DoubleDQN

ROWS = {"64-64": {}, "NatureCNN": {"env": noise(image(4, 84, 84)), "policy": "CnnPolicy"}}
for name, (space, extractor) in NETWORKS.items():
    ROWS[name] = {"env": noise(space), "policy": "MultiInputPolicy", "features_extractor_class": extractor}

for name, description in ROWS.items():
    model, extra = build(DoubleDQN, **description).learn(8), []
    for _ in range(5):
        start = time.perf_counter()
        model.learner.choose_engine()
        model.learn(4, reset_num_timesteps=False)
        middle = time.perf_counter()
        model.learn(4, reset_num_timesteps=False)
        extra.append(middle - start - (time.perf_counter() - middle))
    print(f"{name}: {statistics.median(extra):.3f} s", flush=True)
