"""dkcode encode"""

import hashlib
import json
from argparse import Namespace
from typing import Any

from sklearn.base import is_clusterer

from dkcode import places
from dkcode.cli.job import open_table, resources, show
from dkcode.cli.output import checked_store
from dkcode.datasets.fingerprint import fingerprint
from dkcode.datasets.table import Table
from dkcode.datasets.writing import write_store
from dkcode.estimators.loading import load

# The facts of a fingerprint that earlier releases recorded.
_FIRST_FACTS = (
    *("the data's shape", "the data's type", "the checksum of the data"),
    *("the checksum of sample_weight", "the total of sample_weight"),
    "the checksum of its files' sizes and dates",
)


def run(options: Namespace) -> None:
    model, output = load(options.model), checked_store(options)
    system, path = places.file_system(options.model)
    model_bytes = system.cat_file(path)
    with resources(options) as meter:
        table = open_table(options, model)
        job = _digests(model_bytes, table)
        store = write_store(codes_of(model, table), output, options.overwrite, job=job)
        facts = {"shape": store.shape, "type": str(store.dtype)} | meter.facts(len(table))
    show(options, table, facts | {"output": output})


def _digests(model_bytes: bytes, table: Table) -> list[str]:
    """The job as it is recorded, and as a store that an earlier release began records it."""
    facts = fingerprint(table.source)
    present = [facts, repr(table.opened.reading), table.cleaning.skips_rows]
    earlier = {name: facts[name] for name in _FIRST_FACTS if name in facts}
    texts = map(json.dumps, (present, earlier))
    return [hashlib.sha256(model_bytes + text.encode()).hexdigest() for text in texts]


def codes_of(model: Any, data: Any) -> Any:
    return model.predict(data) if is_clusterer(model) else model.transform(data)
