"""`netvlad classify` on scene15, and bag of words on OpenCV and scikit-learn: `scenes.py [METHOD]...`."""

import sys

import cv2
import numpy as np
from common import data, experiment, show, timed
from sklearn.cluster import KMeans
from sklearn.model_selection import GridSearchCV
from sklearn.svm import LinearSVC

from netvlad.work import in_threads


def grid_sift(path):
    """An OpenCV bin is 1.5 keypoint sizes wide."""
    grey = cv2.imread(str(path), cv2.IMREAD_GRAYSCALE)
    points = [
        cv2.KeyPoint(x, y, 4 / 1.5, 0) for y in range(8, grey.shape[0] - 7, 8) for x in range(8, grey.shape[1] - 7, 8)
    ]
    return cv2.SIFT_create().compute(grey, points)[1]


def plain():
    """As many descriptors, iterations and cross-validation fits as ours, on all cores."""
    paths = [sorted(data(f"scene15/{part}").glob("*/*")) for part in ("train", "test")]
    features = [list(in_threads(grid_sift, part)) for part in paths]
    pooled = np.concatenate(features[0])
    words = KMeans(250, n_init=1, max_iter=20, random_state=0).fit(pooled[:: len(pooled) // 75_000])
    train, test = ([np.bincount(words.predict(x), minlength=250) / len(x) for x in part] for part in features)
    labels = [[path.parent.name for path in part] for part in paths]
    search = GridSearchCV(LinearSVC(), {"C": [1, 10, 30, 100, 1000]}, cv=3).fit(train, labels[0])
    return 100 * search.score(test, labels[1])


rows = []
for method in sys.argv[1:] or ["plain", "bow", "pyramid", "vlad"]:
    if method == "plain":
        rows.append(["OpenCV and scikit-learn, imports not counted", *timed(plain)[::-1]])
    else:
        ran, metrics = experiment(
            "classify", f"train={data('scene15/train')}", f"test={data('scene15/test')}", f"method={method}"
        )
        rows.append([method, metrics["accuracy"], ran.seconds, ran.megabytes])
show(["method", "accuracy", "seconds", "MB"], rows)
