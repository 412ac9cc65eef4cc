"""Reads a table, whether CSV, Parquet or a DataFrame, as features or as a list of images."""

from lowshot.io.dataset import Dataset
from lowshot.io.image_sets import ImageSet
from lowshot.io.readers.columns import Table, find_model_columns
from lowshot.io.readers.feature_tables import read_feature_table
from lowshot.io.readers.image_tables import find_image_column, read_image_table
from lowshot.io.readers.request import Request


def read_table(table: Table, request: Request) -> ImageSet | Dataset:
    """The features or the images of a table, with their labels."""
    model_columns = find_model_columns(table.columns, request.table.feature_columns)
    files = None if model_columns else find_image_column(table, request)
    return read_image_table(table, files, request) if files else read_feature_table(table, model_columns, request)
