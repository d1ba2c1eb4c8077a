"""dkcode encode"""

import hashlib
import json
from argparse import Namespace
from typing import Any

from sklearn.base import is_clusterer

from dkcode import places
from dkcode.cli.job import describe_table, open_table, resources, show
from dkcode.data.fingerprint import fingerprint
from dkcode.data.writing import write_store
from dkcode.estimators.loading import load


def run(options: Namespace) -> None:
    model = load(options.model)
    with resources(options) as meter:
        table = open_table(options, model)
        system, path = places.file_system(options.model)
        job = hashlib.sha256(system.cat_file(path) + json.dumps(fingerprint(table.source)).encode())
        codes = codes_of(model, table)
        store = write_store(codes, options.output, options.overwrite, job=job.hexdigest())
        facts = {"shape": store.shape, "type": str(store.dtype)} | meter.facts(len(table))
    show(describe_table(table) | facts | {"output": places.resolved(options.output)}, options.json)


def codes_of(model: Any, data: Any) -> Any:
    return model.predict(data) if is_clusterer(model) else model.transform(data)
