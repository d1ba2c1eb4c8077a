"""Check a command's output before any work is done."""

from argparse import Namespace

from dkcode import places
from dkcode.io.destinations import destination, is_linked_from, lies_in
from dkcode.io.folders import Folder
from dkcode.io.formats import is_data
from dkcode.io.nodes import node_at
from dkcode.storage.atomic import NewFile, require_file_destination


def checked_output(options: Namespace) -> str:
    """Check a file to be written, so that a bad path does not waste hours of fitting."""
    output, inputs = destination(options.output), _inputs_of(options)
    _refuse_overlap("output", output, [p for p in inputs if p != _model_continued(options)])
    if options.command == "fit" and not options.no_checkpoint:
        checkpoint = destination(options.checkpoint or f"{output}.checkpoint")
        if lies_in(checkpoint, output):
            raise ValueError("The checkpoint and the output must be different files.")
        _refuse_overlap("checkpoint", checkpoint, inputs)
    require_file_destination(output)
    return file_output(output, options.overwrite)


def checked_store(options: Namespace) -> str:
    """For a command whose output is a zarr array. The writer checks what is there now."""
    output, inputs = destination(options.output), _inputs_of(options)
    if _is_below_group(output, options.data):  # the writer refuses the arrays that are read
        inputs.remove(options.data)
    _refuse_overlap("output", output, inputs)
    return output


def file_output(place: places.Place, overwrite: bool) -> str:
    """Without `overwrite`, a file that another command puts there meanwhile is safe too."""
    refuse_existing(place, overwrite)
    return str(place) if overwrite else NewFile(place)


def refuse_existing(place: places.Place, overwrite: bool) -> None:
    if not overwrite and Folder(str(place)).exists():
        raise FileExistsError(f"{place} already exists. Choose another path, or add --overwrite.")


def _inputs_of(options: Namespace) -> list[str]:
    found = [vars(options).get(name) for name in ("model", "data", "weights", "init")]
    if options.cluster:
        from dkcode.cluster.config import read_config

        config = read_config(options.cluster)
        found += [config.scheduler_file, config.tls_ca_file, config.tls_cert, config.tls_key]
        if not places.is_url(options.cluster):
            found.append(options.cluster)
    return list(filter(None, found))


def _is_below_group(output: str, data: str) -> bool:
    if not lies_in(output, data) or lies_in(data, output):
        return False
    node = node_at(Folder(places.absolute(data)))
    return node is not None and not node.is_array


def _model_continued(options: Namespace) -> str | None:
    """The input that the output may replace: a model, which is read whole before any work."""
    if options.command == "update":
        return options.model
    if options.command == "fit" and options.init and not is_data(options.init):
        return options.init
    return None


def _refuse_overlap(role: str, output: str, inputs: list[str]) -> None:
    is_taken = Folder(output).exists()
    for source in inputs:
        if lies_in(source, output):
            harm = f"overwrite the input {source}, and an input is never replaced"
        elif lies_in(output, source) or (is_taken and is_linked_from(output, source)):
            harm = f"{'overwrite' if is_taken else 'become'} part of the input {source}"
        else:
            continue
        raise ValueError(f"The {role} {output} would {harm}. Choose another path.")
