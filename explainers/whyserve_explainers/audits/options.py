"""The options of a rule audit, and its random number generators."""

from dataclasses import dataclass
from typing import Literal

import numpy as np

RuleMethod = Literal["robust", "cred", "oas"]


@dataclass(frozen=True)
class Options:
    method: RuleMethod = "robust"
    max_rules: int | None = None
    """Includes the default rule. None selects the method's default."""
    seed: int = 0
    features: Literal["units", "concepts"] = "units"


@dataclass(frozen=True)
class RandomStreams:
    """Independent generators, so that evaluation samples are equal for all methods and unseen by each."""

    sample: np.random.Generator
    fitting: np.random.Generator
    evaluation: np.random.Generator
    rule_images: np.random.Generator
    occlusion: np.random.Generator
    artifacts: np.random.Generator
    context: np.random.Generator
    names: np.random.Generator

    @classmethod
    def from_seed(cls, seed: int) -> RandomStreams:
        return cls(*np.random.default_rng(seed).spawn(8))
