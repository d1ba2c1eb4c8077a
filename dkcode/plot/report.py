"""One self-contained HTML page: pictures, a certificate and the worst-fitted rows."""

import base64
import io
from collections.abc import Callable, Sequence
from html import escape
from pathlib import PurePath
from typing import Any

from matplotlib.figure import Figure

from dkcode import facts, places
from dkcode.datasets.table import Table
from dkcode.estimators.access import describe_model
from dkcode.plot import of_data, of_model
from dkcode.plot.gathering import worst_of
from dkcode.storage.atomic import replacing
from dkcode.theory.certifying import certify

_PAGE = """<!doctype html>
<html lang="en"><head><meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy"
 content="default-src 'none'; img-src data:; style-src 'unsafe-inline'">
<title>dkcode report</title>
<style>
body {{ font: 15px/1.45 system-ui, sans-serif; max-width: 76rem; margin: 0 auto; padding: 1rem; }}
body {{ color: #222; background: #fff; overflow-wrap: anywhere; }}
h2 {{ border-top: 1px solid #ccc; padding-top: 1rem; }}
nav a {{ margin-right: 1rem; }}
th {{ font-weight: normal; color: #666; vertical-align: top; white-space: nowrap; }}
.grid {{ display: grid; gap: 1rem 2rem; margin-bottom: 1rem; align-items: start;
  grid-template-columns: repeat(auto-fill, minmax(min(22rem, 100%), 1fr)); }}
img {{ width: 100%; }}
</style></head><body><h1>dkcode report</h1>{body}</body></html>
"""


def write_report(
    place: places.Place, models: Sequence[tuple[str, Any]], table: Table | None, held_out: bool
) -> None:
    """Each model comes with its name or path. Only a path's last part is shown."""
    names = [escape(PurePath(places.shown(name)).name) for name, _ in models]
    body = "" if table is None else f"<p>Data: {escape(repr(table))}</p>"
    if len(models) > 1:
        links = "".join(f"<a href=#m{index}>{name}</a> " for index, name in enumerate(names))
        body += f"<nav>{links}</nav>"
    for index, (name, (_, model)) in enumerate(zip(names, models, strict=True)):
        body += f'<h2 id="m{index}">{name}</h2>{_section(model, table, held_out)}'
    with replacing(place) as file:
        file.write(_PAGE.format(body=body).encode())


def _section(model: Any, table: Table | None, held_out: bool) -> str:
    summary, is_in_kernel = describe_model(model), hasattr(model, "landmarks_")
    cells = facts.as_html(summary.pop("model"), summary)
    if not is_in_kernel:
        cells += _image(of_model.atoms, model)
    if len(model.history_) > 1:
        cells += _image(of_model.loss, model)
    if hasattr(getattr(model, "estimator_", model), "explained_variance_ratio_"):
        cells += _image(of_model.scree, model)
    if table is None:
        return f'<div class="grid">{cells}</div>'
    worst = None if getattr(model, "kernel", None) == "precomputed" else worst_of(model, table, 6)
    cells += _image(of_data.usage, model, table) + _image(of_data.codes, model, table)
    if not is_in_kernel:
        cells += _image(of_data.reconstructions, model, table)
    if worst is not None:
        errors = {f"row {n:,}": float(e) for n, e in zip(worst.numbers, worst.errors, strict=True)}
        cells += _image(of_data.draw_worst, model, worst)
        cells += facts.as_html("The largest squared errors", errors)
    return f'<div class="grid">{cells}</div>{_certificate(model, table, held_out)}'


def _certificate(model: Any, table: Table, held_out: bool) -> str:
    try:
        return certify(model, table, held_out=held_out).as_html()
    except ValueError as error:  # the page says why there is none; bad rows fail the next pass too
        return facts.as_html("Certificate", {"none": str(error)})


def _image(draw: Callable[..., Any], *arguments: Any) -> str:
    figure, file = Figure((4.8, 3.5), layout="constrained"), io.BytesIO()
    ax = draw(*arguments, ax=figure.subplots())
    figure.savefig(file, format="png", dpi=150)
    data = base64.b64encode(file.getvalue()).decode()
    return f'<img alt="{escape(ax.get_title())}" src="data:image/png;base64,{data}">'
