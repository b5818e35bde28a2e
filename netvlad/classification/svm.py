"""One-against-all SVMs, linear or with the intersection kernel."""

import math
from dataclasses import dataclass

import numpy as np

from netvlad.work import in_threads, progress

MAX_KERNEL_IMAGES = 4000  # beyond this, the n x n kernel gives way to a linear solver
PENALTIES = (0.3, 1.0, 3.0, 10.0, 30.0)  # C, for a kernel scaled to unit variance
FOLDS = 3
MAP_ORDER, MAP_STEP = 2, 0.6


def intersection(left: np.ndarray, right: np.ndarray) -> np.ndarray:
    """sum(min(a, b)) for all pairs of rows, by way of FAISS's vectorised L1 distance."""
    import faiss

    return (left.sum(1)[:, None] + right.sum(1) - faiss.pairwise_distances(left, right, faiss.METRIC_L1)) / 2


def intersection_map(histograms: np.ndarray) -> np.ndarray:
    """Rows whose dot products approximate `intersection` (Vedaldi and Zisserman, 2012). Sparse stays sparse."""
    logs = np.log(np.maximum(histograms, 1e-30))
    parts = []
    for frequency in (MAP_STEP * order for order in range(MAP_ORDER + 1)):
        weights = np.sqrt(histograms * ((2 if frequency else 1) * MAP_STEP * 2 / math.pi / (1 + 4 * frequency**2)))
        parts += [weights * np.cos(frequency * logs), weights * np.sin(frequency * logs)] if frequency else [weights]
    return np.hstack(parts)


@dataclass
class Svm:
    """Scores are `features @ weights + biases`. `form` says what the features of a descriptor are."""

    form: str  # "linear": itself; "kernel": its intersection with each row of `support`; "map": `intersection_map`
    weights: np.ndarray
    biases: np.ndarray
    support: np.ndarray
    penalty: float = 0
    validated: float = math.nan  # the cross-validated accuracy, in percent

    def predict(self, descriptors: np.ndarray) -> np.ndarray:
        if self.form != "linear":
            descriptors = (
                intersection(descriptors, self.support) if self.form == "kernel" else intersection_map(descriptors)
            )
        return (descriptors @ self.weights + self.biases).argmax(1)


def mean_accuracy(actual: np.ndarray, predicted: np.ndarray) -> float:
    """The mean over the classes present of each one's accuracy, in percent."""
    return 100 * float(np.mean([np.mean(predicted[actual == label] == label) for label in np.unique(actual)]))


def fit_svm(descriptors: np.ndarray, labels: np.ndarray, intersect: bool, seed: int = 0) -> Svm:
    """Every class from 0 on must have an image. The penalty is chosen by cross-validation on these alone."""
    from scipy.sparse import csr_array, vstack
    from sklearn.model_selection import StratifiedKFold
    from sklearn.svm import SVC, LinearSVC

    use_kernel, classes = len(labels) <= MAX_KERNEL_IMAGES, labels.max() + 1
    if use_kernel:
        inputs = (intersection(descriptors, descriptors) if intersect else descriptors @ descriptors.T).astype(float)
        variance = inputs.diagonal().mean() - inputs.mean()
    else:
        blocks = np.array_split(descriptors, len(labels) // 256 + 1)
        inputs = vstack([csr_array(intersection_map(block)) for block in blocks]) if intersect else descriptors
        variance = (inputs * inputs).sum() / len(labels) - np.square(inputs.mean(0)).sum()

    def solve(rows: np.ndarray, penalty: float) -> tuple[np.ndarray, np.ndarray]:
        """Weights on the columns of `inputs`, and biases."""
        weights, biases = np.zeros((inputs.shape[1], classes)), np.zeros(classes)
        given, penalty = (inputs[np.ix_(rows, rows)] if use_kernel else inputs[rows], penalty / max(variance, 1e-12))
        for label in range(classes):
            if use_kernel:
                machine = SVC(C=penalty, kernel="precomputed").fit(given, labels[rows] == label)
                weights[rows[machine.support_], label] = machine.dual_coef_[0]
            else:
                machine = LinearSVC(C=penalty, dual=False, tol=1e-3).fit(given, labels[rows] == label)
                weights[:, label] = machine.coef_[0]
            biases[label] = machine.intercept_[0]
        return weights, biases

    def validate(trial: tuple[float, tuple[np.ndarray, np.ndarray]]) -> float:
        penalty, (rows, held) = trial
        weights, biases = solve(rows, penalty)
        return mean_accuracy(labels[held], (inputs[held] @ weights + biases).argmax(1))

    penalty, validated = PENALTIES[len(PENALTIES) // 2], math.nan
    if (count := min(FOLDS, np.bincount(labels).min())) > 1:
        folds = list(StratifiedKFold(count, shuffle=True, random_state=seed).split(labels, labels))
        trials, scores = [(penalty, fold) for penalty in PENALTIES for fold in folds], []
        with progress("Cross-validating", len(trials), "fit") as bar:
            for score in in_threads(validate, trials):
                scores.append(score)
                bar.update()
        means = np.reshape(scores, (len(PENALTIES), -1)).mean(1)
        penalty, validated = PENALTIES[means.argmax()], float(means.max())
    weights, biases = solve(np.arange(len(labels)), penalty)
    form, support = "map" if intersect else "linear", descriptors[:0]
    if use_kernel and intersect:
        used = weights.any(1)
        form, support, weights = "kernel", descriptors[used], weights[used]
    elif use_kernel:
        weights = descriptors.T @ weights.astype(np.float32)
    return Svm(form, weights.astype(np.float32), biases.astype(np.float32), support, penalty, validated)
