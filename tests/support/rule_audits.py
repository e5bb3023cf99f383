"""Runs rule audits of the models in `array_models`, whose forward functions take images."""

from dataclasses import replace

import numpy as np

from whyserve_explainers.audits.audit import audit_rules
from whyserve_explainers.audits.compare import AuditedVersion
from whyserve_explainers.audits.options import Options


def bind_model(model, data):
    """Return a copy of `model` whose forward functions take row indices of `data`."""

    def bind_function(function):
        return function and (lambda rows: function(data.inputs[rows]))

    return replace(
        model,
        forward=bind_function(model.forward),
        forward_with_feature_maps=bind_function(model.forward_with_feature_maps),
    )


def audit_model(model, data, options=None):
    return audit_rules(bind_model(model, data), data, options or Options())


def build_version(model, data, ruleset, **fields):
    return AuditedVersion(bind_model(model, data), data, np.arange(len(data.holdout)), ruleset, **fields)
