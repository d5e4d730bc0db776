"""What is fitted on the training period: the ids that have an embedding row, and each category's group."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from fastrec.data.events import EventLog, Vocabulary
from fastrec.models.din.options import DinOptions
from fastrec_kernels.behavior import frequent_groups

FILE = "tables.arrow"


@dataclass(frozen=True, eq=False)
class Tables:
    """An id's embedding row is its code here plus one. Row 0 stands for every id that training did not see."""

    items: Vocabulary
    categories: Vocabulary
    features: dict[str, Vocabulary]
    group: np.ndarray  # [len(categories) + 1]: the group of each category row

    @classmethod
    def fit(cls, log: EventLog, options: DinOptions, rows: np.ndarray | slice = slice(None)) -> "Tables":
        """Fit on these rows of `log.samples`."""
        samples = log.samples
        category = samples.category[rows]
        categories = _used(log.categories, category)
        features = {
            name: _used(values, samples.features[rows, column])
            for column, (name, values) in enumerate(log.features.items())
        }
        group = np.full(len(categories) + 1, max(options.category_partitions - 1, 0), np.int32)
        if isinstance(options.category_groups, int):
            events = category if samples.label is None else category[samples.label[rows]]
            by_code = frequent_groups(events, len(log.categories), options.category_groups)
            group[1:] = by_code[log.categories.encode(categories.ids)]
        else:
            for number, names in enumerate(options.category_groups):
                _check_known(names, log.categories)
                members = rows_of(categories, pa.array(names, pa.string()))
                group[members[members > 0]] = number
        return cls(_used(log.items, samples.item[rows]), categories, features, group)

    @property
    def sizes(self) -> tuple[int, int, list[int]]:
        """The numbers of item rows, of category rows and of each feature's rows: a model's first three arguments."""
        return len(self.items) + 1, len(self.categories) + 1, [len(values) + 1 for values in self.features.values()]

    def save(self, folder: Path) -> None:
        columns = {"items": self.items.ids, "categories": self.categories.ids, "group": pa.array(self.group)}
        columns |= {f"feature {name}": values.ids for name, values in self.features.items()}
        # The columns differ in length, so each is one list in a table of one row.
        table = pa.table({name: pa.LargeListArray.from_arrays([0, len(ids)], ids) for name, ids in columns.items()})
        with pa.ipc.new_file(str(folder / FILE), table.schema) as writer:
            writer.write_table(table)

    @classmethod
    def open(cls, folder: Path) -> "Tables":
        try:
            table = pa.ipc.open_file((folder / FILE).read_bytes()).read_all()
            table.validate(full=True)
            columns = {name: table[name][0].values for name in table.column_names}
            items, categories, group = (columns.pop(name) for name in ("items", "categories", "group"))
        except (pa.ArrowException, KeyError) as error:
            raise ValueError(f"{folder / FILE} is damaged: {error}") from None
        features = {name.removeprefix("feature "): Vocabulary(ids) for name, ids in columns.items()}
        return cls(Vocabulary(items), Vocabulary(categories), features, group.to_numpy())


def rows_of(vocabulary: Vocabulary, ids: Any) -> np.ndarray:
    """The embedding row of each id."""
    return vocabulary.encode(ids) + 1


def _used(vocabulary: Vocabulary, codes: np.ndarray) -> Vocabulary:
    used = np.zeros(len(vocabulary), np.bool_)
    used[codes] = True
    return Vocabulary(vocabulary.ids.filter(used))


def _check_known(names: tuple[str, ...], categories: Vocabulary) -> None:
    for name, code in zip(names, categories.encode(pa.array(names, pa.string())), strict=True):
        if code < 0:
            raise ValueError(f"the category groups name {name!r}, which is not a category of the log")
