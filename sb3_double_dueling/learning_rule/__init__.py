"""The learning rule, as pure functions on NumPy arrays or torch tensors, so that every engine runs this one copy."""

from sb3_double_dueling.learning_rule.categorical import CategoricalHead
from sb3_double_dueling.learning_rule.conservative import conservative_penalty
from sb3_double_dueling.learning_rule.heads import Head, ScalarHead
from sb3_double_dueling.learning_rule.losses import LOSSES, Loss
from sb3_double_dueling.learning_rule.munchausen import Munchausen
from sb3_double_dueling.learning_rule.quantile import QuantileHead
from sb3_double_dueling.learning_rule.targets import td_target

__all__ = ["HEADS", "LOSSES", "Head", "Loss", "Munchausen", "ScalarHead", "conservative_penalty", "td_target"]

#: The values of the option ``head``.
HEADS: dict[str, type[Head]] = {"scalar": ScalarHead, "quantile": QuantileHead, "categorical": CategoricalHead}
