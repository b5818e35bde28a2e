"""The commands that take files as ordinary arguments."""

import json
import os
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

from netvlad import guard
from netvlad.errors import InputError, listing
from netvlad.signals import on_a_signal_say

if TYPE_CHECKING:
    from netvlad.images.sizing import Size
    from netvlad.model import Model
    from netvlad.retrieval.map import Match


ModelFile = Annotated[Path, Argument(metavar="MODEL", help="A model file.")]
Sources = Annotated[list[Path], Argument(metavar="IMAGES...", help="Any mix of image files and folders.")]
Output = Annotated[Path, Option("-o", "--output", help="Where to write.")]
Root = Annotated[Path | None, Option(help="Names are paths from here. Default: the folder common to IMAGES.")]
Device = Annotated[str, Option(help="auto, cpu, cuda or cuda:N.")]
SkipDamaged = Annotated[bool, Option("--skip-damaged", help="Leave out unreadable images, and name them.")]
Overwrite = Annotated[bool, Option("--overwrite", help="Replace an earlier output of this command.")]
Verify = Annotated[bool, Option("--verify", help="Check the geometry with SIFT and RANSAC.")]
AsJson = Annotated[bool, Option("--json", help="Print a line of JSON for each image.")]
RESUMES = "Run the same command again, and it goes on from here."


def _gather(
    sources: list[Path], root: Path | None, skip_damaged: bool
) -> tuple[dict[str, str], list["Size"], list[str]]:
    """Name to path and the size of each usable image, and the names of the others."""
    from netvlad.images.find import find_images
    from netvlad.images.survey import decoded_size, header_size, sound_images

    for source in sources:
        if source.suffix == ".safetensors" or (source / "segments").is_dir():
            raise InputError(f"{source} is among the images. A model or a map goes before them.")
    images = find_images(sources, root)
    names, paths = list(images), list(images.values())
    sizes = sound_images(decoded_size if skip_damaged else header_size, paths, skip_damaged)
    skipped = [name for row, name in enumerate(names) if row not in sizes]
    return {names[row]: paths[row] for row in sizes}, list(sizes.values()), skipped


def _check_room(model: "Model", folder: Path, images_in_memory: int = 0, images_on_disk: int = 0) -> None:
    """Say what that many descriptors take, where it is much, and refuse what cannot fit."""
    from netvlad.resources import GB, Needs
    from netvlad.retrieval.descriptors import descriptor_bytes

    needs = Needs(memory=images_in_memory * descriptor_bytes(model), disk=images_on_disk * descriptor_bytes(model))
    advice = "Take fewer images at a time, or a model with smaller descriptors."
    needs.check(model.device, folder, advice, f"Free some, or write to a larger disk. {advice}", quiet_below=GB)


def _check_new_model(output: Path, overwrite: bool) -> None:
    if guard.check_output(output, "model") and not overwrite:
        raise InputError(f"{output} exists. Name another file, or add --overwrite.")


def embed(
    model_file: ModelFile,
    sources: Sources,
    output: Output,
    root: Root = None,
    device: Annotated[str, Option(help="auto (every GPU), cpu, cuda:N, or several with commas.")] = "auto",
    precision: Annotated[str, Option(help="auto, float32, bfloat16 or float16.")] = "auto",
    skip_damaged: SkipDamaged = False,
    overwrite: Overwrite = False,
) -> None:
    """Write embeddings to OUT.npz, or to OUT.h5 for hloc. A killed run resumes."""
    guard.protect([model_file])
    images, sizes, skipped = _gather(sources, root, skip_damaged)

    from netvlad.devices import pick_devices
    from netvlad.interop.embeddings import check_target, finished_images, write_embeddings
    from netvlad.model import load

    models = [load(model_file, one, precision) for one in pick_devices(device)]
    check_target(output, models[0], images, overwrite)
    # The finished parts and the output exist side by side at the end.
    _check_room(models[0], output.parent, images_on_disk=2 * len(images) - finished_images(output))
    with on_a_signal_say(RESUMES):
        write_embeddings(output, models, images, sizes, skipped)
    print(f"Wrote {len(images):,} embeddings of {models[0].dim:,} dimensions to {output}")


def fit(
    kind: Annotated[str, Argument(help="sift-bow, sift-vlad, resnet18-vlad, dinov2-vlad, dense-sift-bow, ...")],
    sources: Sources,
    output: Output,
    words: Annotated[int | None, Option(min=1, help="Vocabulary size. Default: to suit the data.")] = None,
    pixels: Annotated[int | None, Option(min=32 * 32, max=4096 * 4096, help="Image size, in pixels.")] = None,
    weights: Annotated[str | None, Option(help="A backbone's weights file, in place of a download.")] = None,
    sampling: Annotated[str | None, Option(help="Of dense SIFT: grid, random or superpixel.")] = None,
    seed: Annotated[int, Option(min=0, max=2**31 - 1)] = 0,
    device: Device = "auto",
    skip_damaged: SkipDamaged = False,
    overwrite: Overwrite = False,
) -> None:
    """Make a model from unlabelled images."""
    guard.protect([weights])
    _check_new_model(output, overwrite)
    if weights and "sift" in kind and weights != "random":
        raise InputError("--weights is for a backbone, and has no effect on SIFT.")
    if sampling and not kind.startswith("dense-sift"):
        raise InputError("--sampling is for dense-sift-bow and dense-sift-vlad.")
    images = _gather(sources, None, skip_damaged)[0]

    from netvlad import fitting

    options: dict[str, Any] = {"sampling": sampling} if sampling else {}
    model = fitting.fit(kind, images.values(), words, pixels, weights, seed, device, **options)
    model.save(output)
    print(f"Wrote {kind} with {model.dim:,} {'words' if model.is_sparse else 'dimensions'} to {output}")


def index(
    model_file: ModelFile,
    sources: Sources,
    output: Output,
    root: Root = None,
    positions: Annotated[Path | None, Option(help="A table of positions. Default: @ names, EXIF or XMP.")] = None,
    photos: Annotated[bool, Option(help="Keep reduced copies, to verify, re-rank and draw with.")] = True,
    compress: Annotated[bool, Option("--compress", help="Make a new dense map small and approximate.")] = False,
    device: Device = "auto",
    skip_damaged: SkipDamaged = False,
) -> None:
    """Store images in a map, adding to it if it exists."""
    guard.protect([model_file, positions])
    images = _gather(sources, root, skip_damaged)[0]

    from netvlad.model import load
    from netvlad.places.locate import positions_in_table
    from netvlad.retrieval.map import Map

    paths = list(images.values())
    stored = Map(output, load(model_file, device))
    if not (compress or stored.codec):  # the map may have some of the images already
        _check_room(stored.model, output, images_on_disk=max(len(images) - len(stored), 0))
    given = positions_in_table(positions, paths) if positions else None
    with on_a_signal_say(RESUMES):
        added = stored.add(paths, list(images), given, photos, compress)
    others = "; it had the others" * (added < len(images))
    print(f"Added {added:,} of {len(images):,} images{others}. {output} holds {len(stored):,}.")


def search(
    map_folder: Annotated[Path, Argument(metavar="MAP", help="A map made by netvlad index.")],
    sources: Sources,
    k: Annotated[int, Option("-k", min=1, help="Matches for each image.")] = 5,
    verify: Verify = False,
    rerank: Annotated[int, Option(min=0, help="Reorder this many by the backbone's local features.")] = 0,
    known_only: Annotated[bool, Option("--known-only", help="Drop matches below the model's threshold.")] = False,
    picture: Annotated[Path | None, Option(help="Draw the matches in this .jpg or .png file.")] = None,
    as_json: AsJson = False,
    root: Root = None,
    device: Device = "auto",
    skip_damaged: SkipDamaged = False,
) -> None:
    """Find where photos were taken."""
    images = _gather(sources, root, skip_damaged)[0]

    from netvlad.retrieval.map import Map

    if picture:
        from netvlad.retrieval.picture import check_picture, draw_matches

        guard.protect(images.values())  # an earlier picture may be among them
        check_picture(picture, len(images), k)
    stored = Map(map_folder, device=device)
    if known_only and stored.codec:
        raise InputError("A compressed map's scores are approximate, so no threshold holds. Leave out --known-only.")
    if known_only and stored.threshold is None and not verify:
        raise InputError(
            f"The map has no threshold. Set one with: netvlad calibrate model={stored.store.model} data=..."
        )
    if not stored.codec:
        _check_room(stored.model, map_folder, images_in_memory=len(stored))
    results = stored.search(images.values(), k, verify, rerank)
    results = [[match for match in matches if match.known or not known_only] for matches in results]
    for name, matches in zip(images, results, strict=True):
        print(_matches_json(name, matches) if as_json else _matches_text(name, matches))
    if picture:
        draw_matches(stored, images, results, picture)


def _matches_json(query: str, matches: list["Match"]) -> str:
    keys = ("name", "score", "position", "inliers", "known")
    entries = [{key: getattr(match, key) for key in keys if getattr(match, key) is not None} for match in matches]
    return json.dumps({"query": query, "matches": entries})


def _matches_text(query: str, matches: list["Match"]) -> str:
    unknown = all(match.known is False for match in matches)
    lines = [f"{query}: unknown place{', the nearest are' * bool(matches)}" if unknown else query]
    for match in matches:
        inliers = "" if match.inliers is None else f"  {match.inliers:4d} inliers"
        position = ", ".join(f"{key} {round(value, 6)}" for key, value in (match.position or {}).items())
        lines.append(f"  {match.score:.4f}{inliers}  {match.name}  {position}".rstrip())
    return "\n".join(lines)


def pairs(
    model_file: ModelFile,
    sources: Sources,
    output: Output,
    k: Annotated[int, Option("-k", min=1, help="Partners for each image.")] = 20,
    verify: Verify = False,
    root: Root = None,
    device: Device = "auto",
    skip_damaged: SkipDamaged = False,
    overwrite: Overwrite = False,
) -> None:
    """Choose image pairs for COLMAP and hloc."""
    guard.protect([model_file])
    earlier = guard.check_output(output, "pairs")
    images = _gather(sources, root, skip_damaged)[0]
    names = list(images)
    if unusable := [name for name in names if len(name.split()) > 1 or name.startswith("#")]:
        raise InputError(f"COLMAP and hloc cannot read a name with a space or a leading #. Rename:{listing(unusable)}")
    if len(names) < 2:
        raise InputError("Pairs need at least two images.")
    if earlier and not overwrite and not set(output.read_bytes().split()) <= set(map(os.fsencode, names)):
        raise InputError(f"{output} exists and pairs other images. Name another file, or add --overwrite.")

    from netvlad.files import write_text
    from netvlad.model import load
    from netvlad.retrieval.pairs import select_pairs

    model = load(model_file, device)
    _check_room(model, output.parent, images_in_memory=len(images))
    found = select_pairs(model, list(images.values()), k, verify)
    write_text(output, "pairs", "".join(f"{names[first]} {names[second]}\n" for first, second in found.rows.tolist()))
    verified = f", {len(found.rows):,} verified" if verify else ""
    print(f"Pairs: {len(names) * (len(names) - 1) // 2:,} possible, {found.tried:,} tried{verified}. Wrote {output}")
    sizes = ", ".join(map(str, found.components[:10])) + ", ..." * (len(found.components) > 10)
    print(f"{len(found.components):,} connected component{'s' * (len(found.components) > 1)}, of {sizes} images")


def label(
    classifier_file: Annotated[Path, Argument(metavar="CLASSIFIER", help="From netvlad classify.")],
    sources: Sources,
    as_json: AsJson = False,
    root: Root = None,
    device: Device = "auto",
    skip_damaged: SkipDamaged = False,
) -> None:
    """Label images with a saved classifier."""
    images = _gather(sources, root, skip_damaged)[0]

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
    images = list(_gather(int8, None, False)[0].values()) if int8 else []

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
    _check_new_model(output, overwrite)

    from netvlad.interop.weights import import_weights

    model, source = import_weights(weights)
    model.save(output)
    print(f"Imported {source} with {model.dim:,} dimensions to {output}")


COMMANDS: dict[str, Callable[..., None]] = {
    tool.__name__.rstrip("_"): tool for tool in (embed, fit, index, search, pairs, label, export, import_)
}
