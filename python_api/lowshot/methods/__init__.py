"""The low-shot methods, and all that a method of your own needs.

Subclass `Method`, or `Augmenting` for one that generates rows, and give it a name with `register_method`.
"""

from lowshot.data.classes import ClassMemory, ClassRows
from lowshot.methods.augmenting import Augmenting
from lowshot.methods.baselines.meta_tasks import Task, Tasks, minimise
from lowshot.methods.interface import Method, Run
from lowshot.methods.registry import METHODS, method_names, register_method
from lowshot.methods.spaces import PlainSpace, WhitenedSpace
from lowshot.runtime.settings import Bounds

__all__ = [
    "METHODS",
    "Augmenting",
    "Bounds",
    "ClassMemory",
    "ClassRows",
    "Method",
    "PlainSpace",
    "Run",
    "Task",
    "Tasks",
    "WhitenedSpace",
    "method_names",
    "minimise",
    "register_method",
]
