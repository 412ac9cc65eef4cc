"""The classifier as a scikit-learn estimator."""

from sklearn.base import BaseEstimator, ClassifierMixin

from lowshot.api.classifier import Classifier


class LowShotClassifier(Classifier, ClassifierMixin, BaseEstimator):
    __doc__ = Classifier.__doc__
