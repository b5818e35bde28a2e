"""Bag-of-words scene classification on OpenCV and scikit-learn, in float32: `plain_bow.py TRAIN TEST`.

It prints its accuracy. It imports nothing of netvlad's, so that the time of the whole process is its own.
"""

import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import cv2
import numpy as np
from sklearn.cluster import KMeans
from sklearn.model_selection import GridSearchCV
from sklearn.svm import LinearSVC

WORDS, CLUSTERED_DESCRIPTORS = 250, 75_000


def grid_sift(path):
    """Patches of 16 pixels, every 8. An OpenCV bin is 1.5 keypoint sizes wide."""
    grey = cv2.imread(str(path), cv2.IMREAD_GRAYSCALE)
    height, width = grey.shape
    points = [cv2.KeyPoint(x, y, 4 / 1.5, 0) for y in range(8, height - 7, 8) for x in range(8, width - 7, 8)]
    return cv2.SIFT_create().compute(grey, points)[1]


paths = [sorted(Path(folder).glob("*/*")) for folder in sys.argv[1:]]
with ThreadPoolExecutor(cv2.getNumberOfCPUs()) as pool:
    features = [list(pool.map(grid_sift, part)) for part in paths]
pooled = np.concatenate(features[0])
words = KMeans(WORDS, n_init=1, max_iter=20, random_state=0).fit(pooled[:: len(pooled) // CLUSTERED_DESCRIPTORS])
train, test = ([np.bincount(words.predict(x), minlength=WORDS) / len(x) for x in part] for part in features)
train_labels, test_labels = ([path.parent.name for path in part] for part in paths)
search = GridSearchCV(LinearSVC(), {"C": [1, 10, 30, 100, 1000]}, cv=3).fit(train, train_labels)
print(100 * search.score(test, test_labels))
