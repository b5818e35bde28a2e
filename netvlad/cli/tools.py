"""The commands that take files as ordinary arguments."""

import json
import shlex
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from netvlad import guard, launcher
from netvlad.cli.arguments import (
    RESUMES,
    AsJson,
    ClockOffset,
    Device,
    Every,
    ModelFile,
    Output,
    Overwrite,
    Root,
    SkipDamaged,
    Sources,
    check_new_model,
    check_room,
    gather,
)
from netvlad.cli.index import index
from netvlad.cli.maps import info, remove
from netvlad.cli.pairs import pairs
from netvlad.cli.search import search
from netvlad.errors import InputError
from netvlad.signals import on_a_signal_say


def embed(
    model_file: ModelFile,
    sources: Sources,
    output: Output,
    root: Root = None,
    device: Annotated[str, Option(help="auto (every GPU), cpu, cuda:N, or several with commas.")] = "auto",
    precision: Annotated[str, Option(help="auto, float32, bfloat16 or float16.")] = "auto",
    every: Every = None,
    clock_offset: ClockOffset = None,
    skip_damaged: SkipDamaged = False,
    overwrite: Overwrite = False,
) -> None:
    """Write embeddings to OUT.npz, or to OUT.h5 for hloc. A killed run resumes."""
    guard.protect([model_file])
    with launcher.joined():
        launcher.check_same((sources, root, output, every), "their images or their output")
        images, sizes, skipped = launcher.on_first(lambda: gather(sources, root, skip_damaged, every, clock_offset))

        from netvlad.devices import pick_devices
        from netvlad.interop.embeddings import check_target, waiting_folder, write_embeddings
        from netvlad.model import load
        from netvlad.resources import folder_bytes
        from netvlad.retrieval.descriptors import descriptor_bytes

        models = [load(model_file, one, precision) for one in pick_devices(launcher.own_device(device))]
        if launcher.is_first():
            check_target(output, models[0], images, overwrite)
            # The shard store and the output exist side by side at the end.
            finished = folder_bytes(waiting_folder(output)) // descriptor_bytes(models[0])
            check_room(models[0], output.parent, images_on_disk=2 * len(images) - min(finished, len(images)))
        with on_a_signal_say(RESUMES):
            write_embeddings(output, models, images, sizes, skipped)
        if launcher.is_first():
            print(f"Wrote {len(images):,} embeddings of {models[0].dim:,} dimensions to {output}")


def fit(
    kind: Annotated[str, Argument(help="sift-bow, dense-sift-bow, dinov2-vlad, convnext_tiny.fb_in1k-vlad, ...")],
    sources: Sources,
    output: Output,
    words: Annotated[int | None, Option(min=1, help="Vocabulary size. Default: to suit the data.")] = None,
    pixels: Annotated[int | None, Option(min=32 * 32, max=4096 * 4096, help="Image size, in pixels.")] = None,
    weights: Annotated[str | None, Option(help="A backbone's weights file, in place of a download.")] = None,
    output_layer: Annotated[str | None, Option(help="Where to cut a backbone. Default: as in training.")] = None,
    sampling: Annotated[str | None, Option(help="Of dense SIFT: grid, random or superpixel.")] = None,
    seed: Annotated[int, Option(min=0, max=2**31 - 1)] = 0,
    device: Device = "auto",
    every: Every = None,
    clock_offset: ClockOffset = None,
    skip_damaged: SkipDamaged = False,
    overwrite: Overwrite = False,
) -> None:
    """Make a model from unlabelled images."""
    guard.protect([weights])
    check_new_model(output, overwrite)
    for option, is_given in (("--weights", weights not in (None, "random")), ("--output-layer", output_layer)):
        if is_given and kind.startswith(("sift-", "dense-sift-")):
            raise InputError(f"{option} is for a backbone, and has no effect on SIFT.")
    if sampling and not kind.startswith("dense-sift"):
        raise InputError("--sampling is for dense-sift-bow and dense-sift-vlad.")
    images = gather(sources, None, skip_damaged, every, clock_offset)[0]

    from netvlad import fitting

    options: dict[str, Any] = {"sampling": sampling} if sampling else {}
    options |= {"output_layer": output_layer} if output_layer else {}
    model = fitting.fit(kind, images.values(), words, pixels, weights, seed, device, **options)
    model.save(output)
    print(f"Wrote {kind} with {model.dim:,} {'words' if model.is_sparse else 'dimensions'} to {output}")


def shrink(
    model_file: ModelFile,
    sources: Sources,
    output: Output,
    dim: Annotated[int, Option(min=1, help="The size of the new descriptor.")] = 1024,
    seed: Annotated[int, Option(min=0, max=2**31 - 1)] = 0,
    device: Device = "auto",
    every: Every = None,
    clock_offset: ClockOffset = None,
    skip_damaged: SkipDamaged = False,
    overwrite: Overwrite = False,
) -> None:
    """Cut a model's descriptors down to a size, from unlabelled images."""
    guard.protect([model_file])
    check_new_model(output, overwrite)
    images = gather(sources, None, skip_damaged, every, clock_offset)[0]

    from netvlad import shrinking
    from netvlad.model import load

    model = load(model_file, device)
    shrinking.shrink(model, images.values(), dim, seed).save(output)
    print(f"Wrote a model of {dim:,} dimensions, down from {model.dim:,}, to {output}")
    if model.notes.calibration:
        again = f"netvlad calibrate model={shlex.quote(str(output))} data=..."
        print(f"The calibration does not carry over to it. To make one for it: {again}")


def label(
    classifier_file: Annotated[Path, Argument(metavar="CLASSIFIER", help="From netvlad classify.")],
    sources: Sources,
    as_json: AsJson = False,
    root: Root = None,
    device: Device = "auto",
    every: Every = None,
    clock_offset: ClockOffset = None,
    skip_damaged: SkipDamaged = False,
) -> None:
    """Label images with a saved classifier."""
    images = gather(sources, root, skip_damaged, every, clock_offset)[0]

    from netvlad.classification.classifier import Classifier

    for name, found in zip(images, Classifier.load(classifier_file, device).predict(images.values()), strict=True):
        print(json.dumps({"image": name, "label": found}) if as_json else f"{name}\t{found}")


def export(
    model_file: ModelFile,
    output: Output,
    int8: Annotated[list[Path] | None, Option(help="Quantise to int8, calibrating on these images.")] = None,
) -> None:
    """Write a model as ONNX, and check it against PyTorch."""
    if output.suffix.lower() != ".onnx":
        raise InputError(f"{output} must end in .onnx.")
    guard.protect([model_file])
    guard.check_output(output, "ONNX")
    images = list(gather(int8, None, False)[0].values()) if int8 else []

    from netvlad.interop.onnx_export import export_onnx
    from netvlad.model import load

    print(export_onnx(load(model_file, "cpu", "float32"), output, images))


def import_(
    weights: Annotated[Path, Argument(help="The authors' .mat, or a .pth or .pth.tar checkpoint.")],
    output: Output,
    overwrite: Overwrite = False,
) -> None:
    """Turn another NetVLAD tool's weights into a model."""
    guard.protect([weights])
    check_new_model(output, overwrite)

    from netvlad.interop.weights import import_weights

    model, source = import_weights(weights)
    model.save(output)
    print(f"Imported {source} with {model.dim:,} dimensions to {output}")


TOOLS: list[Callable[..., None]] = [embed, fit, shrink, index, search, info, remove, pairs, label, export, import_]
COMMANDS = {tool.__name__.rstrip("_"): tool for tool in TOOLS}
