"""The `whyserve` executable. Only the invoked command is imported, to keep start-up fast."""

import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import typer

from whyserve.errors import WhyserveError, WhyserveWarning
from whyserve.server_package import import_object

# Name: (import path, summary). `train` is a command group.
COMMANDS = {
    "demo": ("whyserve_server.commands.demo:demo", "Start a server and explain the bundled models."),
    "serve": ("whyserve_server.commands.serve:serve", "Serve explanations for a model root."),
    "import": ("whyserve.cli.importing:import_model", "Import a Hugging Face, ONNX or Keras model."),
    "setup-names": ("whyserve.cli.importing:set_up_names", "Set up the model that names audit findings."),
    "models": ("whyserve.cli.models:models", "List the models, with their methods or layers."),
    "text": ("whyserve.cli.text:text", "Explain a text model's predictions."),
    "audit": ("whyserve.cli.audit:audit", "Audit a text or image model for errors and shortcuts."),
    "image": ("whyserve.cli.image:image", "Explain an image model's predictions with heat maps."),
    "compare": ("whyserve.cli.audit:compare", "Compare two versions of a text or image model."),
    "drift": ("whyserve.cli.drift:drift", "Test whether two data sets differ, and show what changed."),
    "records": ("whyserve.cli.records:records", "Look up, label, export or delete recorded predictions."),
    "datasets": ("whyserve.cli.jobs:datasets", "List, upload or delete data sets."),
    "jobs": ("whyserve.cli.jobs:jobs", "List or cancel jobs."),
    "prune": ("whyserve.cli.prune:prune", "Prune a text or image model within an accuracy limit."),
    "repair": ("whyserve.cli.repair:repair", "Repair the shortcuts of a text or image model."),
    "train": ("whyserve_server.commands.train:app", "Train a text or image model from the papers."),
}
_PASS_UNKNOWN_FLAGS = {"ignore_unknown_options": True, "allow_extra_args": True}


def main(arguments: list[str] | None = None) -> None:
    arguments = sys.argv[1:] if arguments is None else arguments
    # TF-Serving's image and KServe pass flags without a command.
    if arguments and arguments[0].startswith("--") and arguments[0] != "--help":
        arguments = ["serve", *arguments]
    app = typer.Typer(
        add_completion=False, no_args_is_help=True, rich_markup_mode=None, pretty_exceptions_enable=False
    )
    app.callback(help="Explains deployed TensorFlow classifiers.")(lambda: None)
    try:
        for name, (target, summary) in COMMANDS.items():
            command = import_object(target) if arguments[:1] == [name] else lambda: None
            if isinstance(command, typer.Typer):
                app.add_typer(command, name=name, short_help=summary)
            else:
                context_settings = _PASS_UNKNOWN_FLAGS if name == "serve" else None
                app.command(name, short_help=summary, context_settings=context_settings)(command)
        with _print_warnings():
            app(arguments, prog_name="whyserve")
    except (WhyserveError, OSError) as error:
        from whyserve.terminal import sanitize_text

        sys.exit(f"Error: {sanitize_text(str(error), keep_lines=True)}")


@contextmanager
def _print_warnings() -> Iterator[None]:
    """Print each `WhyserveWarning` as a plain line on standard error."""
    show_default = warnings.showwarning

    def show_warning(message: Warning | str, category: type[Warning], *details: Any, **options: Any) -> None:
        if not issubclass(category, WhyserveWarning):
            show_default(message, category, *details, **options)
            return
        from whyserve.terminal import print_line

        print_line(str(message), "yellow", stderr=True)

    with warnings.catch_warnings(action="always", category=WhyserveWarning):
        warnings.showwarning = show_warning
        yield
