"""Check a command's output before any work is done."""

from argparse import Namespace

from dkcode import places
from dkcode.storage.atomic import require_file_destination


def checked_output(options: Namespace) -> str:
    """A bad destination must not come to light only after hours of fitting."""
    output = places.resolved(options.output)
    for source in filter(None, map(vars(options).get, ("data", "weights"))):
        if places.is_within(output, source):
            raise ValueError(f"The output {output} would overwrite part of the input {source}.")
    require_file_destination(output)
    refuse_existing(output, options.overwrite)
    return output


def refuse_existing(place: places.Place, overwrite: bool) -> None:
    if places.exists(place) and not overwrite:
        raise FileExistsError(f"{place} already exists. Choose another path, or add --overwrite.")
