"""Decision lists: ordered IF-THEN rules on the units of one layer."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

MAX_RULES = 1000  # Bounds the response size, as each rule includes its images. Far more than is readable.


@dataclass(frozen=True, order=True)
class Premise:
    """Satisfied when the unit's value is above the threshold (`on`), or at or below it (not `on`).

    The threshold is exactly representable in float32, so storing it as one changes no decision.
    """

    unit: int
    on: bool
    threshold: float

    def is_satisfied(self, values: np.ndarray) -> np.ndarray:
        return values > self.threshold if self.on else values <= self.threshold


@dataclass(frozen=True)
class Rule:
    """An M-of-N rule: matches when `at_least` premises are satisfied. The default rule has none."""

    premises: tuple[Premise, ...]
    at_least: int
    class_index: int

    @classmethod
    def from_conjunction(cls, premises: Sequence[Premise], class_index: int) -> Rule:
        return cls(tuple(premises), len(premises), class_index)

    @property
    def is_default(self) -> bool:
        return not self.premises


@dataclass(frozen=True)
class Ruleset:
    """The first rule that matches decides."""

    rules: tuple[Rule, ...]

    @property
    def units(self) -> list[int]:
        """The units that occur in any premise, ascending."""
        return sorted({premise.unit for rule in self.rules for premise in rule.premises})

    def match_rules(
        self, activations: np.ndarray, units: Sequence[int] | np.ndarray | None = None
    ) -> np.ndarray:
        """Map `activations` [rows, columns] to each row's first matching rule index, or -1.

        `units` holds the unit index of each column. By default the columns are the whole layer.
        """
        column_of = {
            int(unit): column
            for column, unit in enumerate(range(activations.shape[1]) if units is None else units)
        }
        used_units = self.units
        values = dict(zip(used_units, activations.T[[column_of[unit] for unit in used_units]], strict=True))
        rule_indices = np.full(len(activations), -1, np.int32)
        for index, rule in reversed(list(enumerate(self.rules))):
            satisfied_counts = np.zeros(len(activations), np.int16)
            for premise in rule.premises:
                satisfied_counts += premise.is_satisfied(values[premise.unit])
            np.putmask(rule_indices, satisfied_counts >= rule.at_least, index)
        return rule_indices

    def get_classes(self, rule_indices: np.ndarray) -> np.ndarray:
        """Map rule indices to class indices, and -1 to -1."""
        return np.array([*(rule.class_index for rule in self.rules), -1])[rule_indices]
