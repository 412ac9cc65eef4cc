"""CP-AAN on text embeddings: which package is a docstring from, given five of each new package's?

The texts are the docstrings of scikit-learn and SciPy, and the embedding is latent semantic analysis, so nothing is
downloaded. Any sentence encoder's vectors can take their place.
"""

import inspect
import sys
from importlib import import_module

import numpy as np
from sklearn.decomposition import TruncatedSVD
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.pipeline import make_pipeline

from lowshot import evaluate

BASE = [
    "scipy.linalg",
    "scipy.optimize",
    "scipy.signal",
    "scipy.special",
    "scipy.stats",
    "scipy.interpolate",
    "sklearn.metrics",
    "sklearn.datasets",
]
NOVEL = [
    "scipy.ndimage",
    "scipy.fft",
    "scipy.integrate",
    "sklearn.linear_model",
    "sklearn.preprocessing",
    "sklearn.cluster",
]
MAX_CHARACTERS = 600
DIMENSIONS = 128


def main(episodes: str = "500") -> None:
    texts = []
    labels = []
    for package in BASE + NOVEL:
        members = inspect.getmembers(import_module(package), callable)
        docs = {inspect.getdoc(member) or "" for name, member in members if not name.startswith("_")}
        texts += sorted(doc[:MAX_CHARACTERS] for doc in docs)
        labels += [package] * len(docs)
    embedding = make_pipeline(TfidfVectorizer(stop_words="english"), TruncatedSVD(DIMENSIONS, random_state=0))
    embedding.fit(np.array(texts)[np.isin(labels, BASE)])

    methods = ["prototypes", f"cpaan:episodes={episodes}"]
    results = evaluate(embedding.transform(texts), labels, methods, base_classes=BASE, shots=[5])
    for method in methods:
        print(f"{method}: {results.accuracy(method, 5, 'novel top-1')}")


if __name__ == "__main__":
    main(*sys.argv[1:])
