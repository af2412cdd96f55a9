"""A site's own data, as a study's plan gets them."""

from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ..._tables.columns import Booleans, Floats
from ..._tables.reader import FileOptions
from ...training._plans.data import split_rows
from ..agreed import analyses_in
from ..state import StudyState
from ..tables.extract import Extract, labelled_rows, read_extract
from ..tables.plans import SiteRows, site_rows
from .course import Course


class TableRows(NamedTuple):
    """A table's rows before they are scaled."""

    features: Floats
    labels: Floats
    is_training: Booleans

    @classmethod
    def of(cls, course: Course, extract: Extract, site: str) -> "TableRows":
        assert course.features is not None
        labels = extract.columns[course.features.label.name].values
        is_training = np.zeros(len(labels), bool)
        is_training[split_rows(len(labels), course.training.args.validation_ratio, site)[0]] = True
        return cls(course.features.matrix(extract), labels, is_training)

    def sums(self, course: Course) -> dict[str, Floats]:
        assert course.features is not None
        return course.features.sums(self.features[self.is_training], self.labels[self.is_training])

    def scaled(self, course: Course, state: StudyState) -> SiteRows:
        preprocessing = course.preprocessing(state)
        labels: Any = self.labels.astype(np.int64) if preprocessing.classes else self.labels
        return site_rows(self.features, labels, self.is_training, preprocessing)


def extract_for(course: Course, path: Path, options: FileOptions) -> Extract:
    assert course.training.label is not None
    if (analyses := analyses_in(course.description)) is None:
        extract = read_extract(path, course.description.columns, options)
    else:  # Otherwise the sum that scales the columns, less an analysis's, could be one patient's.
        extract = analyses.kept(read_extract(path, analyses.columns, options))
    return labelled_rows(extract, course.training.label, path)
