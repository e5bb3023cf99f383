"""Hidden unit clarification, which pushes sigmoid units towards 0 or 1 so that they read as off or on."""

from typing import Any

import keras


@keras.saving.register_keras_serializable("whyserve")
class Clarification(keras.regularizers.Regularizer):
    """Use as `Dense(50, "sigmoid", activity_regularizer=Clarification())`.

    The penalty is `strength` times the mean over the units of min(h, 1 - h). The paper's Eq. 1 sums over the
    units, but then its strength of 0.5 outweighs the task and the network learns nothing.
    """

    def __init__(self, strength: float = 0.5) -> None:
        self.strength = strength

    def __call__(self, units: Any) -> Any:
        # Keras divides an activity penalty by the batch size.
        distances = keras.ops.mean(keras.ops.minimum(units, 1 - units), axis=-1)
        return self.strength * keras.ops.sum(distances)

    def get_config(self) -> dict[str, float]:
        return {"strength": self.strength}
