"""Report sections and their HTML. The template is inline: Flower bundles only Python files."""

import io
from base64 import b64encode
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

from jinja2 import Environment
from matplotlib.figure import Figure

from fed_app.storage.file_writing import write_atomically
from fed_app.storage.run_directory import FIGURES_DIRECTORY, REPORT_FILE

TEMPLATE = """<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy"
      content="default-src 'none'; img-src data:; style-src 'unsafe-inline'">
<title>{{ page.title }}</title>
<style>
body { font: 16px/1.5 system-ui, sans-serif; color: #1a1a1a; background: #fff;
       max-width: 1210px; margin: 2rem auto; padding: 0 1rem; }
h1, p { overflow-wrap: anywhere; }
h1 { font-size: 1.6rem; }
h2 { font-size: 1.15rem; margin: 2.2rem 0 0; padding-top: .8rem; border-top: 1px solid #ddd; }
.outcome { font-size: 1.15rem; padding: .7rem 1rem; background: #eef5fa;
           border-left: 4px solid #0072b2; white-space: pre-line; }
.caption { color: #555; margin: .2rem 0 .8rem; }
summary { cursor: pointer; font-size: .9rem; margin-top: .3rem; }
img { max-width: 100%; }
.scroll { overflow: auto; max-height: 90vh; }
table { border-collapse: collapse; font-size: .8rem; font-variant-numeric: tabular-nums; }
thead { position: sticky; top: 0; z-index: 1; background: #eef5fa; }
th, td { padding: .2rem .35rem; border: 1px solid #e3e3e3; }
td { text-align: right; white-space: nowrap; }
.text td { text-align: left; white-space: pre-wrap; overflow-wrap: anywhere; }
tbody th { position: sticky; left: 0; background: #fff; text-align: left; font-weight: 500;
           min-width: 7rem; overflow-wrap: break-word; }
</style>
{% macro render_table(section) %}
<div class="scroll"><table class="{{ 'text' if section.left_aligned else 'numbers' }}">
<thead>
{% if section.groups %}
<tr>{% for name, span in section.groups %}<th colspan="{{ span }}">{{ name }}</th>{% endfor %}</tr>
{% endif %}
<tr>{% for name in section.columns %}<th>{{ name }}</th>{% endfor %}</tr>
</thead>
<tbody>
{% for row in section.rows %}
<tr><th>{{ row[0] }}</th>{% for cell in row[1:] %}<td>{{ cell }}</td>{% endfor %}</tr>
{% endfor %}
</tbody>
</table></div>
{% endmacro %}
<h1>{{ page.title }}</h1>
<p class="outcome">{{ page.outcome }}</p>
{% if page.details %}<p>{{ page.details }}</p>{% endif %}
{% for section, image in sections %}
<h2>{{ section.title }}</h2>
<p class="caption">{{ section.caption }}</p>
{% if image %}
<img src="data:image/png;base64,{{ image }}" alt="{{ section.title }}">
{% else %}
{{ render_table(section) }}
{% for table in section.expansions %}
<details><summary>{{ table.title }}</summary>
{% if table.caption %}<p class="caption">{{ table.caption }}</p>{% endif %}
{{ render_table(table) }}
</details>
{% endfor %}
{% endif %}
{% endfor %}
</html>
"""


@dataclass(frozen=True)
class Chart:
    """A figure, which is also saved as `figures/NAME.png`."""

    name: str
    title: str
    caption: str
    figure: Figure
    private: bool = False  # If true, the PNG and the page are readable by their owner only.


@dataclass(frozen=True)
class Table:
    """A table of text. `groups` are (heading, column span) pairs shown above `columns`."""

    title: str
    caption: str
    columns: Sequence[str]
    rows: Sequence[Sequence[object]]
    groups: Sequence[tuple[str, int]] = ()
    left_aligned: bool = False
    label_count: int = 1  # The number of leading columns that identify a row.
    expansions: Sequence[Table] = ()  # Collapsed tables below this one, in the HTML page only.
    private: bool = False  # As for `Chart`.


@dataclass(frozen=True)
class Page:
    """A report. Entries of `sections` that are None are omitted."""

    title: str
    outcome: str
    details: str
    sections: Iterable[Chart | Table | None]


def write_page(output_directory: Path, page: Page) -> Path:
    """Write `page` and its PNG files to `output_directory`; return the path of the HTML file."""
    sections = [
        (
            section,
            _save_chart(section, output_directory / FIGURES_DIRECTORY)
            if isinstance(section, Chart)
            else "",
        )
        for section in filter(None, page.sections)
    ]
    template = Environment(autoescape=True, trim_blocks=True).from_string(TEMPLATE)
    private = any(section.private for section, _ in sections)
    with write_atomically(output_directory / REPORT_FILE, private=private) as file:
        file.write(template.render(page=page, sections=sections).encode(errors="replace"))
    return output_directory / REPORT_FILE


def _save_chart(chart: Chart, output_directory: Path) -> str:
    image = io.BytesIO()
    # Run the layout engine once and unset it; otherwise `savefig` renders the figure twice.
    if engine := chart.figure.get_layout_engine():
        engine.execute(chart.figure)
        chart.figure.set_layout_engine(None)
    chart.figure.savefig(image, format="png", pil_kwargs={"compress_level": 3})
    output_directory.mkdir(exist_ok=True)
    with write_atomically(output_directory / f"{chart.name}.png", private=chart.private) as file:
        file.write(image.getvalue())
    return b64encode(image.getvalue()).decode()
