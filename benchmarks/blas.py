"""A whole ``DoubleDQN`` update of a wide tanh network, against NumPy's BLAS on that update's matrix products alone."""

import time
from functools import partial
from itertools import pairwise

import numpy as np
from timing import interleave, speedup
from torch import nn

from sb3_double_dueling import DoubleDQN

for width, batch_size, repeats in ((256, 128, 400), (512, 256, 60), (1024, 1024, 6)):
    network = {"net_arch": [width, width], "activation_fn": nn.Tanh}
    model = DoubleDQN("MlpPolicy", "Acrobot-v1", learning_starts=2000, policy_kwargs=network, seed=0).learn(2000)
    products = []
    for layer, (n_in, n_out) in enumerate(pairwise([6, width, width, 3])):
        shapes = (batch_size, n_in), (n_out, n_in), (batch_size, n_out)
        x, w, y = (np.random.default_rng(0).random(shape, np.float32) for shape in shapes)
        products += [(x, w.T, y.copy())] * 3 + [(y.T, x, w.copy())] + [(y, w, x.copy())] * (layer > 0)

    def blas(products=products, repeats=repeats):
        for left, right, out in products * repeats:
            np.matmul(left, right, out=out)

    # BLAS's threads spin for a while after their work, and would take a core from whoever came next.
    pause = partial(time.sleep, 0.2)
    times = interleave({"ours": partial(model.train, repeats, batch_size), "pause": pause, "BLAS": blas, "_": pause}, 7)
    print(f"width {width}, batch {batch_size}: {1 / speedup(times, 'ours', 'BLAS', 'wall'):.2f} times BLAS's time")
