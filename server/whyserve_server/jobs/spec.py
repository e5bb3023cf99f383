"""The specification of a job, and its content-addressed id."""

import hashlib
import json
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from google.protobuf.message import Message

from whyserve_server.classifier.model import Classifier
from whyserve_server.jobs.code_version import CODE_VERSION


@dataclass(frozen=True)
class JobSpec:
    """`target` is `module:function`, called in the job process as `function(job: JobContext) -> Message`.

    It is a string so that the server does not import the job's dependencies. `options` must hold every
    setting that affects the result. A reference to the spec keeps its models' files on disk.
    """

    kind: str
    target: str
    models: Sequence[Classifier]
    dataset_id: str
    options: Message
    uses_tf_serving: bool
    reference_id: str = ""
    """A second data set that the result derives from."""

    @cached_property
    def id(self) -> str:
        models = [[model.name, model.version, model.fingerprint] for model in self.models]
        options = self.options.SerializeToString(deterministic=True).hex()
        dataset_ids = self.dataset_id + self.reference_id
        identity = [self.kind, models, dataset_ids, options, CODE_VERSION, self.uses_tf_serving]
        return hashlib.sha256(json.dumps(identity).encode()).hexdigest()[:24]
