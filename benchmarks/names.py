"""Audits with the naming model, through a real server: the gate's verdict, and the names of the findings.

python -m benchmarks.names [--contexts DIRECTORY] [--reports DIRECTORY] [MODEL...]

It needs `whyserve setup-names`. `--contexts` is the output of `benchmarks.contexts`, whose cases took no part
in setting the constants.
"""

import argparse
import sys
import tempfile
from pathlib import Path

import numpy as np

from benchmarks.harness import PRETRAINED, format_markdown_table
from tests.support.servers import SHARED, link_models, run_server
from whyserve import Audit, Client
from whyserve.gates import GatePolicy
from whyserve_server.image.naming.manifest import find_latest_version
from whyserve_server.runtime.settings import Settings

FLOWER_COUNT = 200
# Words of which a name must contain one, to fit a PACS style.
STYLE_WORDS = {
    "art_painting": ("painting", "artwork"),
    "cartoon": ("cartoon", "clip art", "comic", "illustration"),
    "sketch": ("sketch", "drawing", "doodle"),
    "photo": ("photo", "snapshot"),
}
# The usual style of each class.
CASES = {
    "painted_dogs": ("art_painting", "photo"),
    "sketched_dogs": ("sketch", "cartoon"),
    "cartoon_elephants": ("cartoon", "art_painting"),
}


def list_models(root: Path, cases: dict[str, tuple[str, str]]) -> list[tuple[Path, Path]]:
    """Return (model, data) for each case and its balanced control."""
    return [
        (root / f"{name}{suffix}", root.parent / "data" / name)
        for name in cases
        for suffix in ("", "_balanced")
    ]


def link_flowers(directory: Path) -> Path:
    paths = sorted((SHARED / "data/photos/flowers/test").glob("*/*"))
    for index in np.random.default_rng(0).permutation(len(paths))[:FLOWER_COUNT]:
        (link := directory / paths[index].parent.name / paths[index].name).parent.mkdir(
            parents=True, exist_ok=True
        )
        link.symlink_to(paths[index].resolve())
    return directory


def describe_audit(audit: Audit, styles: tuple[str, ...]) -> list[str]:
    findings = []
    for shortcut in (*audit.shortcuts, *audit.message.confounded):
        text = f"{audit.classes[shortcut.class_index].label}: {shortcut.text or 'no name'}"
        text += f" ({shortcut.context.source or shortcut.kind}"
        if shortcut.text and styles and STYLE_WORDS.keys() >= set(styles):
            is_negated = shortcut.text.startswith("not ")
            if any(word in shortcut.text for word in STYLE_WORDS[styles[shortcut.class_index ^ is_negated]]):
                text += ", negates the other style" if is_negated else ", fits"
            else:
                text += ", DOES NOT FIT"
        findings.append(f"{text})")
    return [
        "passes" if GatePolicy(fail_on_shortcut=True).evaluate_audit(audit.message).passed else "fails",
        "; ".join(findings) or "none",
        f"{sum(bool(feature.description) for feature in audit.features)} of {len(audit.features)}",
        str(audit.message.naming.images),
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*")
    parser.add_argument("--contexts", type=Path)
    parser.add_argument("--reports", type=Path)
    arguments, naming_model = parser.parse_args(), Settings().naming_model
    if not (find_latest_version(naming_model) and (PRETRAINED / "painted_dogs").is_dir()):
        sys.exit("Skipped: this needs `whyserve setup-names`, and `painted_dogs` in WHYSERVE_PRETRAINED.")
    with tempfile.TemporaryDirectory() as scratch:
        styles, flowers = dict(CASES), link_flowers(Path(scratch, "flowers"))
        audits = list_models(PRETRAINED, CASES) + [
            (PRETRAINED / name, flowers) for name in ("flowers", "flowers_vit")
        ]
        if arguments.contexts:
            from benchmarks import contexts  # It imports TensorFlow.

            styles |= (cases := {name: case[1] for name, case in contexts.CASES.items()})
            audits += list_models(arguments.contexts / "models", cases)
        paths = {model.name: (model, data) for model, data in audits}
        paths = {name: paths[name] for name in arguments.models or paths}
        root, rows = link_models(Path(scratch, "models"), *(model for model, _ in paths.values())), []
        with (
            run_server(root, job_nice=0, max_warm_models=0, naming_model=naming_model) as server,
            Client(server.address, timeout=3600) as client,
        ):
            for name, (_, data) in paths.items():
                audit = client.audit(name, data, names=True)
                rows.append([f"`{name}`", *describe_audit(audit, styles.get(name, ()))])
                print(*rows[-1], sep=" | ", file=sys.stderr)
                if arguments.reports:
                    audit.save_html(arguments.reports / f"{name}.html")
    print(format_markdown_table(["Model", "Gate", "Findings", "Named concepts", "Embedded images"], rows))


if __name__ == "__main__":
    main()
