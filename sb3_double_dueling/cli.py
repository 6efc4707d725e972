"""The ``sb3-double-dueling`` command. It imports nothing heavy until the arguments have been read."""

import argparse
import os
import re
import signal
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from sb3_double_dueling.algorithms.variants import BASELINES, FACTORIAL, VARIANTS
from sb3_double_dueling.common.counts import refuse_ambiguous_count
from sb3_double_dueling.study.folder import MEASURES, RECORD, STUDY, StudyError, read_study

FAILED, BAD_INPUT, INTERRUPTED = 1, 2, 130

_WORDS = {"true": True, "false": False, "none": None, "null": None}


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command, and return its exit status."""
    parser = _parser()
    arguments = vars(parser.parse_args(argv))
    command = arguments.pop("command")
    # As under `python -m`, the user's envs and wrappers may lie in the current folder.
    sys.path.append(os.getcwd())
    commands: dict[str, Any] = {"compare": _compare, "report": _report, "resume": _resume}
    refusal = ValueError if command == "resume" else StudyError
    try:
        return commands[command](**arguments)
    except (refusal, OSError) as error:
        print(f"{parser.prog} {command}: error: {error}", file=sys.stderr)
        # An error number comes from the system, as when the disk fills, and not from a check of the input.
        return FAILED if getattr(error, "errno", None) else BAD_INPUT
    except KeyboardInterrupt:
        print("Stopped. The same command again continues.", file=sys.stderr)
        return INTERRUPTED


def _compare(**arguments: Any) -> int:
    from sb3_double_dueling.study import Agent, compare

    for name in ("sweep", "hyperparams", "env_kwargs"):
        arguments[name] = _as_dict(name, arguments.get(name, []))
    for words in arguments.pop("agent", []):
        try:
            agent = Agent(words[1], words[0], **_as_dict("agent", list(map(_pair, words[2:]))))
        except (argparse.ArgumentTypeError, TypeError, IndexError):
            example = '--agent "Long PPO" ppo n_steps:4096'
            raise StudyError(f"--agent takes a label, an algorithm and its settings, as in {example}") from None
        arguments["algos"] = [*arguments.get("algos", []), agent]
    previous = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        result = compare(**arguments)
    finally:
        signal.signal(signal.SIGTERM, previous)
    return 0 if result is None or result.is_complete else FAILED


def _report(folder: str) -> int:
    read_study(Path(folder).expanduser())  # Refuses a wrong folder before the plotting is loaded.
    from sb3_double_dueling.study import report

    report(folder)
    return 0


def _resume(run_dir: str) -> int:
    if not Path(run_dir).is_dir():
        raise ValueError(f"There is no folder {run_dir}. Give a run's, such as logs/ddqn/LunarLander-v3_1.")
    if any(Path(run_dir, name).exists() for name in (RECORD, STUDY)):
        raise ValueError(f"{run_dir} belongs to a study. The same `compare` command continues it.")
    from sb3_double_dueling.zoo.resume import resume

    resume(run_dir)
    return 0


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="sb3-double-dueling", description="Double and Dueling DQN for SB3.")
    commands = parser.add_subparsers(dest="command", required=True)
    summary = "does it help? Double, Dueling, an option or another algorithm, on any envs"
    compare = commands.add_parser(
        "compare",
        help=summary,
        description="Train agents on several seeds and report. The same command again "
        "continues a study, or adds seeds, agents or envs.",
        epilog="Exit status: 0 if all is finished, 1 if not, 2 for bad input, 130 if interrupted.",
        argument_default=argparse.SUPPRESS,  # The defaults are those of the Python function.
    )
    _add_compare_options(compare)
    report = commands.add_parser("report", help="write the report of a study, finished or not")
    report.add_argument("folder", metavar="DIR", help="the --out folder of compare")
    resume = commands.add_parser("resume", help="continue a run of rl_zoo3.train from its last checkpoint")
    resume.add_argument("run_dir", metavar="RUN_DIR", help="such as logs/ddqn/LunarLander-v3_1")
    return parser


def _add_compare_options(parser: argparse.ArgumentParser) -> None:
    names: dict[str, Any] = {"nargs": "+", "action": _ExtendList, "type": _split}
    seeds: dict[str, Any] = names | {"type": _numbers, "metavar": "SEED"}
    pairs: dict[str, Any] = {"nargs": "+", "action": "extend", "type": _pair, "metavar": "KEY:VALUE"}
    count: dict[str, Any] = {"type": _number, "metavar": "N"}

    group = parser.add_argument_group("what to train")
    add = group.add_argument
    add("--env", required=True, **names, help="one or more: a Gymnasium id such as LunarLander-v3, or module:Class")
    add(
        "--algos", metavar="ALGO", **names,
        help=f"{' '.join(VARIANTS)}, the baselines {' '.join(BASELINES)}, or module:Class "
        f"(default, unless there is an --agent: {' '.join(FACTORIAL)})",
    )  # fmt: skip
    add(
        "--agent", nargs="+", action="append", metavar=("LABEL ALGO", "KEY:VALUE"),
        help="one more agent, with a label and settings of its own; can be repeated",
    )  # fmt: skip
    either = group.add_mutually_exclusive_group().add_argument
    either("--seeds", type=_seed_count, metavar="N", help="train on the seeds 1 to N (default: 5)")
    either("--train-seeds", dest="seeds", **seeds, help="train on these seeds")
    add("-n", "--n-timesteps", **count, help="env steps for each run (default: what the settings say)")
    add(
        "--sweep", nargs="+", action="extend", type=_sweep, metavar="KEY=A,B",
        help="values to try, such as target_update_interval=10,100,1000; several keys give every combination",
    )  # fmt: skip
    add(
        "--conf-file",
        metavar="F",
        help="a hyperparameter file, or shipped settings: default, plain (one-step), nair, "
        "and for Atari hour, hour52, nature, bai",
    )
    add("--hyperparams", **pairs, help="changes to the settings, such as gamma:0.98")
    add("--env-kwargs", **pairs, help="arguments for the env")
    add("--gym-packages", metavar="MODULE", **names, help="modules that register your envs")

    add = parser.add_argument_group("how to score").add_argument
    add("--measure", choices=MEASURES, help="what the verdicts are on (default: score, that of the final agent)")
    add("--eval-episodes", **count, help="episodes for each final agent and test seed (default: 100)")
    add("--eval-epsilon", type=float, metavar="E", help="their share of random actions (default: 0; Atari 0.01)")
    add("--test-seeds", **seeds, help="seeds of those episodes (default: each training seed has its own)")
    add("--n-evaluations", **count, help="points on the evaluation curves (default: 10)")

    add = parser.add_argument_group("where to run").add_argument
    add("--out", metavar="DIR", help="the study's folder (default: studies/ENV)")
    add("--jobs", **count, help="runs at a time (default: what cores and memory allow; 2 on a GPU)")
    add("--ray-address", metavar="A", help="run on this Ray cluster: auto, or HOST:PORT")
    add("--device", help="the torch device (default: auto)")
    add("--checkpoint-seconds", type=float, metavar="S", help="least time between checkpoints (default: 60)")
    add(
        "--dry-run",
        action="store_true",
        help="check everything and print the plan and its estimated time, but write nothing",
    )


class _ExtendList(argparse.Action):
    """Makes one list of ``a b``, ``a,b`` and a repeated option."""

    def __call__(self, parser: Any, namespace: Any, values: Any, option_string: Any = None) -> None:
        items = [item for group in values for item in group]
        setattr(namespace, self.dest, getattr(namespace, self.dest, []) + items)


def _split(text: str) -> list[str]:
    """Split at the commas that are outside brackets and quotes."""
    parts, depth = [""], 0
    for token in re.findall(r"""'[^']*'|"[^"]*"|.""", text, re.DOTALL):
        depth += (token in ("(", "[", "{")) - (token in (")", "]", "}"))
        if token == "," and depth == 0:
            parts.append("")
        else:
            parts[-1] += token
    return [part.strip() for part in parts if part.strip()]


def _number(text: str) -> float:
    refuse_ambiguous_count("count", text, argparse.ArgumentTypeError)
    try:
        number = float(text)
    except ValueError:
        raise argparse.ArgumentTypeError(f"'{text}' is not a number such as 100000 or 1e5") from None
    return int(number) if number.is_integer() else number


def _numbers(text: str) -> list[float]:
    return [_number(part) for part in _split(text)]


def _seed_count(text: str) -> float:
    if "," in text:
        raise argparse.ArgumentTypeError("this is the number of seeds; list seeds with --train-seeds")
    return _number(text)


def _key_and_rest(text: str, example: str) -> tuple[str, str]:
    match = re.fullmatch(r"\s*(\w+)\s*[:=]\s*(\S.*)", text, re.DOTALL)
    if match is None:
        raise argparse.ArgumentTypeError(f"'{text}' is not a key and its value; write, with no spaces, {example}")
    return match[1], match[2].strip()


def _pair(text: str) -> tuple[str, Any]:
    key, value = _key_and_rest(text, "gamma:0.98")
    return key, _value(key, value)


def _sweep(text: str) -> tuple[str, list[Any]]:
    key, values = _key_and_rest(text, "gamma=0.9,0.99")
    return key, [_value(key, value) for value in _split(values)]


def _value(key: str, text: str) -> Any:
    """A Python expression, as in the zoo. Anything else, such as ``mse``, stays text."""
    refuse_ambiguous_count(key, text, argparse.ArgumentTypeError)
    if text.lower() in _WORDS:
        return _WORDS[text.lower()]
    try:
        return eval(text, {"__builtins__": {"dict": dict, "int": int, "float": float, "list": list}})
    except Exception:
        # The zoo evaluates what needs its own names, such as dict(activation_fn=nn.Tanh).
        return int(text) if text.isdecimal() else text


def _as_dict(name: str, pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    values: dict[str, Any] = {}
    for key, value in pairs:
        if key in values:
            raise StudyError(f"--{name.replace('_', '-')} gives '{key}' twice.")
        values[key] = value
    return values
