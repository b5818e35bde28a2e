"""One-against-all SVMs, linear or with the intersection kernel. scikit-learn fits them; labelling goes without it.

Shapes: n images, d numbers a descriptor, C classes.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from netvlad import signals
from netvlad.work import CORES, progress, slices

MAX_KERNEL_IMAGES = 4000  # beyond this, the n x n kernel gives way to a linear solver
PENALTIES = (0.3, 1.0, 3.0, 10.0, 30.0)  # C, for features of unit total variance; scene15 peaks in the middle
FOLDS = 3
# The explicit map samples the kernel's spectrum at 0 and at this many multiples of this step: 5 numbers for each 1.
MAP_ORDER, MAP_STEP = 2, 0.6
COLUMNS_AT_ONCE = 256  # of all rows stay in the processor's cache, which makes the kernel three times as fast
MAPPED_AT_ONCE = 256  # rows, which are dense until they are stored


def intersection(left: np.ndarray, right: np.ndarray) -> np.ndarray:
    """(n, m): sum(min(a, b)) for rows (n, d) and (m, d). It is (|a| + |b| - |a - b|) / 2, and FAISS has a fast L1."""
    import faiss

    distances = np.zeros((len(left), len(right)))
    for columns in slices(left.shape[1], COLUMNS_AT_ONCE):
        signals.check()
        distances += faiss.pairwise_distances(left[:, columns], right[:, columns], faiss.METRIC_L1)
    return (left.sum(1)[:, None] + right.sum(1) - distances) / 2


def intersection_map(histograms: np.ndarray) -> np.ndarray:
    """(n, d) to (n, 5 d), whose dot products approximate `intersection` (Vedaldi and Zisserman, 2012). Zeros stay."""
    logs = np.log(np.maximum(histograms, 1e-30))
    parts = [np.sqrt(histograms * (MAP_STEP * _spectrum(0)))]
    for order in range(1, MAP_ORDER + 1):
        frequency = order * MAP_STEP
        amplitudes = np.sqrt(histograms * (2 * MAP_STEP * _spectrum(frequency)))
        parts += [amplitudes * np.cos(frequency * logs), amplitudes * np.sin(frequency * logs)]
    return np.hstack(parts)


def _spectrum(frequency: float) -> float:
    """Of the intersection kernel."""
    return 2 / math.pi / (1 + 4 * frequency**2)


@dataclass
class Svm:
    """Scores are `features @ weights + biases`. `form` says what the features of a descriptor are."""

    form: str  # "linear": itself; "kernel": its intersection with each row of `support`; "map": `intersection_map`
    weights: np.ndarray  # (features, C)
    biases: np.ndarray  # (C,)
    support: np.ndarray  # (support vectors, d); empty but for "kernel"
    penalty: float = 0
    validated: float = math.nan  # the cross-validated accuracy, in percent

    def predict(self, descriptors: np.ndarray) -> np.ndarray:
        """Descriptors (n, d) to classes (n,)."""
        if self.form == "kernel":
            features = intersection(descriptors, self.support)
        elif self.form == "map":
            features = intersection_map(descriptors)
        else:
            features = descriptors
        return (features @ self.weights + self.biases).argmax(1)


def mean_accuracy(actual: np.ndarray, predicted: np.ndarray) -> float:
    """The mean over the classes present of each one's accuracy, in percent."""
    return 100 * float(np.mean([np.mean(predicted[actual == label] == label) for label in np.unique(actual)]))


def fit_svm(
    descriptors: np.ndarray, labels: np.ndarray, intersect: bool, seed: int = 0, penalties: Sequence[float] = PENALTIES
) -> Svm:
    """From descriptors (n, d) and labels (n,), which cover 0 to C - 1. Cross-validation chooses among `penalties`."""
    fit = _fit_on_kernel if len(labels) <= MAX_KERNEL_IMAGES else _fit_on_features
    svm = fit(descriptors, labels, intersect, seed, penalties)
    svm.weights, svm.biases = svm.weights.astype(np.float32), svm.biases.astype(np.float32)
    if len(svm.biases) == 1:  # for two classes scikit-learn fits one SVM, whose score is the second's
        svm.weights, svm.biases = np.hstack([-svm.weights, svm.weights]), np.hstack([-svm.biases, svm.biases])
    return svm


def _fit_on_kernel(
    descriptors: np.ndarray, labels: np.ndarray, intersect: bool, seed: int, penalties: Sequence[float]
) -> Svm:
    """One kernel matrix (n, n) serves every class, fold and penalty."""
    from sklearn.multiclass import OneVsRestClassifier
    from sklearn.svm import SVC

    kernel = (intersection(descriptors, descriptors) if intersect else descriptors @ descriptors.T).astype(float)
    variance = kernel.diagonal().mean() - kernel.mean()
    machines = OneVsRestClassifier(SVC(kernel="precomputed"), n_jobs=CORES)
    penalty, validated = _fit_best(machines, penalties, variance, kernel, labels, seed)
    dual_weights = np.zeros((len(labels), len(machines.estimators_)), np.float32)
    for column, machine in enumerate(machines.estimators_):
        dual_weights[machine.support_, column] = machine.dual_coef_[0]
    biases = np.concatenate([machine.intercept_ for machine in machines.estimators_])
    if intersect:
        is_support = dual_weights.any(1)
        return Svm("kernel", dual_weights[is_support], biases, descriptors[is_support], penalty, validated)
    return Svm("linear", descriptors.T @ dual_weights, biases, descriptors[:0], penalty, validated)


def _fit_on_features(
    descriptors: np.ndarray, labels: np.ndarray, intersect: bool, seed: int, penalties: Sequence[float]
) -> Svm:
    """Time and memory grow linearly with the images."""
    from scipy.sparse import csr_array, vstack
    from sklearn.svm import LinearSVC

    features = descriptors
    if intersect:
        blocks = np.array_split(descriptors, len(labels) // MAPPED_AT_ONCE + 1)
        features = vstack([csr_array(intersection_map(block)) for block in blocks])
    variance = (features * features).sum() / len(labels) - np.square(features.mean(0)).sum()
    machine = LinearSVC(dual=False, tol=1e-3)
    penalty, validated = _fit_best(machine, penalties, variance, features, labels, seed)
    form = "map" if intersect else "linear"
    return Svm(form, machine.coef_.T, machine.intercept_, descriptors[:0], penalty, validated)


def _fit_best(
    estimator: Any, penalties: Sequence[float], variance: float, inputs: Any, labels: np.ndarray, seed: int
) -> tuple[float, float]:
    """Fit `estimator` with the best of `penalties`, each divided by the features' `variance`.

    Returns that penalty and its cross-validated accuracy. If a class has one image, they are the middle one and NaN.
    """
    from joblib import parallel_config
    from sklearn import config_context
    from sklearn.model_selection import GridSearchCV, StratifiedKFold
    from sklearn.multiclass import OneVsRestClassifier

    def score(fitted: Any, held_inputs: Any, held_labels: np.ndarray) -> float:
        signals.check()
        bar.update()
        return mean_accuracy(held_labels, fitted.predict(held_inputs))

    # Threads go to the classes or to the search, since scikit-learn's threads race when they are nested.
    name, threads = ("estimator__C", 1) if isinstance(estimator, OneVsRestClassifier) else ("C", CORES)
    scaled = [penalty / max(variance, 1e-12) for penalty in penalties]
    best, validated = len(penalties) // 2, math.nan
    fold_count = min(FOLDS, int(np.bincount(labels).min()))
    # Threads share the inputs, which need no new check for each class.
    with parallel_config("threading"), config_context(assume_finite=True):
        if fold_count > 1:
            folds = StratifiedKFold(fold_count, shuffle=True, random_state=seed)
            search = GridSearchCV(
                estimator, {name: scaled}, scoring=score, cv=folds, n_jobs=threads, refit=False, error_score="raise"
            )
            with progress("Cross-validating", len(penalties) * fold_count, "fit") as bar:
                search.fit(inputs, labels)
            best, validated = search.best_index_, float(search.best_score_)
        estimator.set_params(**{name: scaled[best]}).fit(inputs, labels)
    return penalties[best], validated
