"""`netvlad.evaluate`: models, other tools' descriptors and baselines, on one data set or several."""

import re
import tempfile
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, overload

import torch

from netvlad import launcher, outputs, tracking
from netvlad.devices import pick_device
from netvlad.errors import InputError
from netvlad.evaluation import writing
from netvlad.evaluation.cache import descriptor_folder
from netvlad.evaluation.compare import Comparison
from netvlad.evaluation.external import DescriptorFile
from netvlad.evaluation.leakage import choose_split
from netvlad.evaluation.methods import Method, Sources, open_methods
from netvlad.evaluation.options import EvalOptions, eval_options
from netvlad.evaluation.recall import Outcome, ranking_needs, score
from netvlad.evaluation.results import Results, Summary
from netvlad.evaluation.searching import EncodedSplit, Searches
from netvlad.files import write_csv
from netvlad.images.sizing import Size
from netvlad.model import Model
from netvlad.options import LARGER_DISK
from netvlad.places.check import with_caveats
from netvlad.places.places import Places, Split
from netvlad.places.preparing import readable, sampled_sizes
from netvlad.resources import Needs, folder_bytes
from netvlad.retrieval.search import Search

Data = Places | Split
SUMMARY = "summary.csv"


@overload
def evaluate(model: Sources, places: Data, baselines: Sequence[str] | None = None, **options: Any) -> Results: ...
@overload
def evaluate(
    model: Sources, places: Mapping[str, Data], baselines: Sequence[str] | None = None, **options: Any
) -> Summary: ...
def evaluate(
    model: Sources, places: Data | Mapping[str, Data], baselines: Sequence[str] | None = None, **options: Any
) -> Results | Summary:
    """Score methods under one protocol: `evaluate(model, places, baselines=[])["netvlad"].recall(1)`.

    `model` is a `Model`, a model file, an `.npz` or `.h5` of descriptors, a list of those, a dict that names them, or
    None. `places` is what `netvlad.read` gives, or a dict of such for `results[data set][method]`.

    `baselines` and `options` are those of `eval.py`, with its defaults: `split`, `rerank`, `verify`,
    `sequence`, `backbone`, `logger`, `output_dir`, `cache`, `device`, `precision`, `seed` and `skip_damaged`.
    Files are written only with an `output_dir`, and the report there lists the dict `settings`, if one is given.
    With that folder or `cache={"dir": DIR}`, a call resumes and reuses descriptors: see docs/scale.md.
    """
    settings = options.pop("settings", None)
    chosen = eval_options(options if baselines is None else options | {"baselines": baselines})
    is_several = isinstance(places, Mapping)
    data_sets = _named(places)
    folders = {name: chosen.output_dir and chosen.output_dir / name for name in data_sets}
    for results_folder in filter(None, folders.values()):
        outputs.check_folder(results_folder, outputs.RESULTS | {outputs.SKIPPED: "skipped images"})
    if is_several and chosen.output_dir:
        outputs.check_folder(chosen.output_dir, {SUMMARY: "results"})
    settings = settings or chosen.model_dump(mode="json")
    with ExitStack() as stack:
        stack.enter_context(torch.random.fork_rng([]))  # the caller's random numbers stay as they were
        torch.default_generator.manual_seed(chosen.seed)
        chosen.device = launcher.own_device(chosen.device)
        methods = open_methods(model, chosen.baselines, chosen.device, chosen.precision)
        working = chosen.output_dir or Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="netvlad-")))
        is_named = bool(chosen.cache.dir or chosen.output_dir)
        keep = is_named and chosen.cache.keep
        scratch = stack.enter_context(descriptor_folder(chosen.cache.dir or working, keep, settings))
        # Where nothing could reuse them, descriptors go to files that not even a kill leaves behind.
        runner = _Runner(methods, chosen, scratch, resumable=is_named or is_several or launcher.is_joined())
        # All that can be refused is, for every data set, before any is embedded.
        splits = {name: launcher.on_first(partial(runner.plan, data)) for name, data in data_sets.items()}
        config = settings | {"logger": chosen.logger, "output_dir": str(working)}
        is_logged = chosen.logger != {"name": "csv"} and launcher.is_first()
        loggers = [tracking.create_logger(config)] if is_logged else []
        wandb_run = tracking.start_loggers(loggers, config)
        ready = launcher.on_first(lambda: {name: runner.prepare(splits[name], folders[name]) for name in splits})
        summary = Summary()
        for name, folder in folders.items():
            summary[name] = runner.run(*ready[name])
            if folder and launcher.is_first():
                outputs.set_aside(folder, outputs.RESULTS)
                shown = next(iter(methods.values()), None)
                writing.save_results(
                    folder, summary[name], shown if isinstance(shown, Model) else None, {"settings": settings}
                )
        if is_several and chosen.output_dir and launcher.is_first():
            outputs.set_aside(chosen.output_dir, [SUMMARY])
            write_csv(chosen.output_dir / SUMMARY, "results", summary.rows())
        if wandb_run:
            writing.upload(wandb_run, summary)
        elif loggers:
            writing.log_recalls(loggers[0], summary)
    return summary if is_several else summary[""]


def _named(places: Data | Mapping[str, Data]) -> dict[str, Data]:
    """Each data set under the name of its subfolder. A lone one has none."""
    data_sets = dict(places) if isinstance(places, Mapping) else {"": places}
    for name, data in data_sets.items():
        if not isinstance(data, Places | Split):
            raise InputError(f"The data must be netvlad.Places, as netvlad.read gives, not a {type(data).__name__}.")
        if isinstance(places, Mapping) and not (isinstance(name, str) and re.fullmatch(r"[^./\\][^/\\]*", name)):
            raise InputError(f"A data set's name is also its folder's, so {name!r} cannot be one. Choose a plain word.")
    if not data_sets:
        raise InputError("Give at least one data set.")
    return data_sets


class _Runner:
    """The methods of one call, ready for any split. The baselines share the first model's backbone."""

    def __init__(self, methods: dict[str, Method], options: EvalOptions, scratch: Path, resumable: bool) -> None:
        self.methods, self.options, self.scratch, self.resumable = methods, options, scratch, resumable
        self.models = {name: method for name, method in methods.items() if isinstance(method, Model)}
        self.files = {name: method for name, method in methods.items() if isinstance(method, DescriptorFile)}
        options.check_methods(has_any=bool(methods), has_model=bool(self.models))
        for model in self.models.values():
            Search(model, rerank=options.rerank)  # refuses one that cannot re-rank
        first = next(iter(self.models.values()), None)
        self.device = first.device if first else pick_device(options.device)
        self.comparisons = {
            name: self._comparison(model, options.baselines if row == 0 else [])
            for row, (name, model) in enumerate(self.models.items())
        }
        if options.baselines and not first:
            self.comparisons[""] = self._comparison(None, options.baselines)

    def _comparison(self, model: Model | None, baselines: Sequence[str]) -> Comparison:
        options = self.options
        return Comparison(
            model,
            baselines,
            backbone=options.backbone,
            device=self.device,
            scratch=self.scratch,
            resumable=self.resumable,
            precision=options.precision,
            seed=options.seed,
        )

    def plan(self, data: Data) -> Split:
        """The split to use, if memory and disk allow."""
        split = choose_split(data, self.options.split, self.models)
        split.check_matchable()
        if self.options.sequence and split.database.labels is not None:
            raise InputError("sequence follows a route, and places with labels lie along none. Leave it out.")
        if self.options.sequence and Path(split.queries.paths[0]).name.startswith("@"):
            caveat = "Names with @ sort by position, so their order is no drive and may flatter the +sequence row."
            split = replace(split, caveats=(*split.caveats, caveat))
        needs, sizes = Needs(), sampled_sizes([split]) if self.comparisons else []
        for comparison in self.comparisons.values():
            needs = needs.before(comparison.needs(split, sizes))
        for file in self.files.values():
            needs = needs.before(ranking_needs(split, file.row_bytes, file.row_bytes))
        needs = replace(needs, disk=max(needs.disk - folder_bytes(self.scratch), 0))  # what a killed run has left
        needs.check(self.device, self.scratch, "Ask for fewer baselines.", LARGER_DISK)
        return split

    def prepare(self, split: Split, folder: Path | None) -> tuple[Split, list[Size], dict[str, Any]]:
        """The split without damaged images, their sizes, and their rows in each descriptor file."""
        sizes: list[Size] = []
        if self.comparisons or self.options.verify or self.options.skip_damaged:  # descriptors alone need no image
            (split,), sizes = readable([split], self.options.skip_damaged, folder and folder / outputs.SKIPPED)
        rows = {name: file.rows_of(split.paths) for name, file in self.files.items()}
        return with_caveats(split), sizes, rows

    def run(self, split: Split, sizes: list[Size], rows: dict[str, Any]) -> Results:
        """The methods in the order given, each followed by its searches, and then the baselines."""
        options, outcomes = self.options, dict[str, Outcome]()
        searches = Searches(bool(self.models), options.rerank, options.verify, options.sequence)
        for name, comparison in self.comparisons.items():
            found = comparison.run(split, sizes, searches if name or not self.files else None)
            own = self.models[name].method if name else None
            for key, outcome in found.items():
                method, plus, ending = key.partition("+")
                outcomes[f"{name}{plus}{ending}" if method == own else key] = outcome
        if not launcher.is_first():
            return Results({})
        for name, file in self.files.items():
            with file.read(rows[name], self.scratch) as descriptors:
                outcomes[name] = score(split, descriptors, self.device)
                encoded = EncodedSplit(split, descriptors, None, self.device, self.scratch)
                for ending, outcome in searches.outcomes(None, outcomes[name], encoded).items():
                    outcomes[name + ending] = outcome
        order = [name + ending for name in self.methods for ending in ("", *Searches.ENDINGS)]
        return Results({name: outcomes[name] for name in order if name in outcomes} | outcomes)
