"""`whyserve train`: trains the two papers' networks from labelled data."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated

import typer

from whyserve.model_directory import check_model_directory
from whyserve.terminal import print_line
from whyserve_server.runtime.tensorflow_import import import_tensorflow_quietly

app = typer.Typer(
    help="Train one of the papers' networks and export it as a SavedModel.", no_args_is_help=True
)

OutputOption = Annotated[Path, typer.Option(help="Model directory. The next version is added to it.")]
ColumnOption = Annotated[str | None, typer.Option(help="Column name, or number if there is no header.")]
SeedOption = Annotated[
    int, typer.Option(min=0, max=2**32 - 1, help="Seeds the weights and the order of the data.")
]


@app.command()
def text(
    data: Annotated[Path, typer.Option(help="A table of texts and labels.")],
    out: OutputOption,
    kernels: Annotated[str, typer.Option(help="The n-gram sizes, one convolution each.")] = "1,2,3",
    filters: Annotated[int, typer.Option(min=1, help="Filters per kernel size.")] = 40,
    dimensions: Annotated[int, typer.Option(min=1, help="Word embedding size.")] = 50,
    hidden: Annotated[int, typer.Option(min=1, help="Units of the hidden dense layer.")] = 32,
    vocabulary: Annotated[int, typer.Option(min=3, help="Maximum vocabulary size.")] = 20_000,
    length: Annotated[
        int | None,
        typer.Option(min=1, help="Sequence length in words. Default: the longest text's, from 32 to 400."),
    ] = None,
    epochs: Annotated[int, typer.Option(min=1, help="Maximum epochs. The best one is kept.")] = 30,
    text_column: ColumnOption = None,
    label_column: ColumnOption = None,
    split_column: ColumnOption = None,
    seed: SeedOption = 0,
) -> None:
    """Train a text CNN that takes raw strings."""
    from whyserve_server.models.training.labelled_texts import read_labelled_texts

    with _report_input_errors():
        sizes = _parse_sizes(kernels, "--kernels")
        check_model_directory(out)
        rows = read_labelled_texts(
            data, text_column=text_column, label_column=label_column, split_column=split_column
        )
        print_line(f"{len(rows.texts):,} texts in the classes {rows.classes}", stderr=True)

        with import_tensorflow_quietly():
            from whyserve_server.models.training.text import TextCnnOptions, train_text

        options = TextCnnOptions(
            kernels=tuple(sorted(set(sizes))),
            filters=filters,
            dimensions=dimensions,
            hidden=hidden,
            vocabulary=vocabulary,
            length=length,
            epochs=epochs,
            seed=seed,
        )
        version_directory, accuracy = train_text(rows, out, options, _print_epoch)
    print_line(f"Wrote {version_directory}. Validation accuracy: {accuracy:.1%}.")


@app.command()
def image(
    data: Annotated[Path, typer.Option(help="A .npz file, or a directory with one subdirectory per class.")],
    out: OutputOption,
    classes: Annotated[str, typer.Option(help="Train on these only, by name or number: 0,1,5,8.")] = "",
    class_names: Annotated[str, typer.Option(help="Names for the labels 0, 1, 2 and so on: cat,dog.")] = "",
    layers: Annotated[
        str,
        typer.Option(
            help="Hidden layers, the feature layer last. Default: 400,200,100,50, or 200,100,50,16 for up to "
            "4 classes."
        ),
    ] = "",
    clarification: Annotated[
        float, typer.Option(min=0, help="Strength of the penalty that pushes feature units to 0 or 1.")
    ] = 0.5,
    size: Annotated[
        int | None, typer.Option(min=1, help="Resize image files to this square. Default: up to 64 a side.")
    ] = None,
    transparency: Annotated[
        str | None,
        typer.Option(metavar="drop|white|black", help="Background of transparent pixels. Default: drop."),
    ] = None,
    bit_depth: Annotated[
        int | None, typer.Option(min=8, max=16, help="How many bits of a 16-bit file hold data, such as 12.")
    ] = None,
    epochs: Annotated[int, typer.Option(min=1, help="Maximum epochs. The best one is kept.")] = 20,
    label_column: ColumnOption = None,
    split_column: ColumnOption = None,
    seed: SeedOption = 0,
) -> None:
    """Train a dense image classifier with a sigmoid feature layer."""
    from whyserve.images import read_images
    from whyserve_server.classifier.config import ImageConfig
    from whyserve_server.models.training.labelled_images import load_training_images

    with _report_input_errors():
        sizes = _parse_sizes(layers, "--layers") if layers else None
        if transparency and transparency.lower() not in ("drop", "white", "black"):
            raise ValueError(f"--transparency must be drop, white or black; got {transparency!r}.")
        image_config = ImageConfig.model_validate(
            {"transparency": transparency or None, "bit_depth": bit_depth}
        )
        check_model_directory(out)
        image_data = read_images(data, label_column=label_column, split_column=split_column)
        for skipped in image_data.skipped:
            print_line(f"Skipped: {skipped}", stderr=True)
        rows = load_training_images(
            image_data,
            image_config,
            selected_classes=_parse_names(classes),
            names=_parse_names(class_names),
            side=size,
        )
        print_line(f"{len(rows.labels):,} labelled images in the classes {rows.classes}", stderr=True)

        with import_tensorflow_quietly():
            from whyserve_server.models.training.image import ImageNetOptions, train_image

        options = ImageNetOptions(
            layers=sizes, clarification=clarification, epochs=epochs, seed=seed, image_config=image_config
        )
        version_directory, accuracy = train_image(
            rows.images, rows.labels, rows.classes, out, options, _print_epoch
        )
    print_line(f"Wrote {version_directory}. Validation accuracy: {accuracy:.1%}.")


def _parse_names(value: str) -> list[str]:
    return [name.strip() for name in value.split(",") if name.strip()]


def _parse_sizes(value: str, option: str) -> tuple[int, ...]:
    parts = value.replace(",", " ").split()
    if not parts or not all(part.isdecimal() and int(part) > 0 for part in parts):
        raise ValueError(f"{option} must be positive integers, such as 1,2,3; got {value!r}.")
    return tuple(map(int, parts))


def _print_epoch(epoch: int, accuracy: float) -> None:
    print_line(f"Epoch {epoch}: validation accuracy {accuracy:.1%}", stderr=True)


@contextmanager
def _report_input_errors() -> Iterator[None]:
    try:
        yield
    except (ValueError, OSError) as error:
        print_line(f"Error: {error}", stderr=True)
        raise typer.Exit(1) from None
