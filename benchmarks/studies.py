"""How the cost of ``compare`` and ``report`` grows with a study. The runs are tiny, so it is mostly overhead."""

import tempfile
import time

from sb3_double_dueling.study import compare, report

SIZES = {
    "20 runs": {},
    "10 times the seeds": {"seeds": 50},
    "10 sweep values": {"sweep": {"target_update_interval": range(100, 1100, 100)}},
    "10 times the steps": {"n_timesteps": 12_000},
}


def seconds(function, *args, **kwargs) -> float:
    start = time.perf_counter()
    function(*args, **kwargs, verbose=False)
    return time.perf_counter() - start


if __name__ == "__main__":
    for name, changes in SIZES.items():
        with tempfile.TemporaryDirectory() as out:
            options = {"n_timesteps": 1200, "eval_episodes": 2, "n_evaluations": 2, "out": out} | changes
            print(f"| {name} | {seconds(compare, 'CartPole-v1', **options):.0f} s | {seconds(report, out):.1f} s |")
