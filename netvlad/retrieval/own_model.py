"""The model that a map fits for itself where the user gives none, and fits again as the map grows.

Words from the first few photos of a street serve a whole district badly: on london they cost about 6 points of R@1.
"""

import logging
from collections.abc import Sequence
from contextlib import suppress

from netvlad.files import PathLike
from netvlad.fitting import centred_vlad_model, fit_for
from netvlad.images.decode import Source
from netvlad.model import load
from netvlad.retrieval.catalogue import Catalogue, Refitted
from netvlad.retrieval.store import Manifest, Store
from netvlad.retrieval.writer import records_of, writing

log = logging.getLogger(__name__)

REFIT_GROWTH = 2  # on london, words from the first half of a map serve as well as words from all of it
MAX_REFITTED = 2000  # stored images, which are all embedded again. So many have shown most of what a district holds.


def fit_own_model(folder: PathLike, arriving: Sequence[Source], device: str) -> None:
    """Before `arriving` are added: begin the map with a fitted model, or refit the one that it has outgrown."""
    store = Store(folder)
    manifest = store.read()
    with suppress(Refitted):  # another process has just done it
        if manifest is None:
            _begin(store, arriving, device)
        elif manifest.fitted_on:
            _refit_if_outgrown(Catalogue(store, manifest.fingerprint), arriving, device)


def _begin(store: Store, images: Sequence[Source], device: str) -> None:
    model = fit_for("map", images, device)
    catalogue = Catalogue(store, model.fingerprint)
    catalogue.manifest = Manifest(model.fingerprint, fitted_on=len(images))
    with writing(catalogue, model):
        pass


def _refit_if_outgrown(catalogue: Catalogue, arriving: Sequence[Source], device: str) -> None:
    catalogue.refresh()
    least_size = max(len(catalogue), len(arriving))  # the map may have some of those images already
    if least_size < REFIT_GROWTH * catalogue.manifest.fitted_on or len(catalogue) > MAX_REFITTED:
        return
    records = catalogue.consistently(lambda: records_of(catalogue.segments))
    photos, manifest = [record.photo for record in records], catalogue.manifest
    if not all(photos):
        log.info("The map has outgrown its words, and lacks the photos to refit them. A new map of all finds more.")
        return
    log.info("The map has outgrown its words. Fitting new ones, and embedding its %s photos again", f"{len(photos):,}")
    earlier, images = load(catalogue.store.current_model(), device), [*photos, *arriving]
    model = centred_vlad_model(earlier.features, earlier.sizing, images, earlier.device)
    model.notes = earlier.notes
    renewed = [record._replace(descriptor=new) for record, new in zip(records, model.encode(photos), strict=True)]
    with writing(catalogue, earlier) as writer:
        if catalogue.manifest == manifest:  # or another writer has changed the map, and the next call tries again
            writer.replace_model(model, renewed, fitted_on=len(images))
