"""Two servers with their model root and their store in one S3 bucket."""

from collections.abc import Iterator
from pathlib import Path

import whyserve
from benchmarks.operations.traffic import Check, is_correct
from tests.support import tiny_model
from tests.support.servers import run_server, wait_until
from tests.support.tools import start_s3_server


def run_replicas(directory: Path, scale: float) -> Iterator[Check]:
    tiny_model.publish_version(directory / "root/tiny", 1)
    tiny_model.publish_image_model(directory / "root/squares")
    with start_s3_server(directory / "s3") as s3:
        s3.filesystem.put(str(directory / "root"), "whyserve/models", recursive=True)
        shared = {"state": "s3://whyserve/store", "storage_options": s3.options, "job_nice": 0}
        with (
            run_server("s3://whyserve/models", **shared) as first,
            run_server("s3://whyserve/models", **shared) as second,
            whyserve.Client(first.address) as first_client,
            whyserve.Client(second.address) as second_client,
        ):
            before = len(second_client.list_datasets().datasets)
            data = first_client.upload_dataset(tiny_model.generate_images(500)).id
            computed = second_client.audit("squares", data)
            passed = before == 0 and bool(computed.rules) and not computed.cached
            yield Check(
                "A data set uploaded to one is usable on the other", f"{len(computed.rules)} rules", passed
            )

            cached_audit = first_client.audit("squares", data)
            passed = cached_audit.cached and list(cached_audit.rules) == list(computed.rules)
            yield Check(
                "A ruleset computed on one is a cache hit on the other",
                f"cached: {cached_audit.cached}",
                passed,
            )

            tiny_model.write_version(directory / "next", 2)
            s3.filesystem.put(str(directory / "next"), "whyserve/models/tiny/2", recursive=True)
            text = "a good film"
            wait_until(
                lambda: all(
                    client.explain_text("tiny", text).model.version == 2
                    for client in (first_client, second_client)
                )
            )
            passed = all(
                is_correct(text, client.explain_text("tiny", text), 2)
                for client in (first_client, second_client)
            )
            yield Check("Both take up a version published to the bucket", "version 2", passed)
