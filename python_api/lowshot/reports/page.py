"""A self-contained HTML page. Jinja2 escapes all text on its way in."""

import base64
import io
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from jinja2 import Environment, StrictUndefined
from matplotlib.figure import Figure

from lowshot.io.atomic import PathLike, atomic_write

_TEMPLATE = """\
<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width">
<title>{{ title }}</title>
<style>
body { font: 15px/1.5 system-ui, sans-serif; max-width: 84rem; margin: 2rem auto; padding: 0 1rem }
img { max-width: 100% }
.table { overflow-x: auto }
table { border-collapse: collapse; font-variant-numeric: tabular-nums }
th, td { padding: .2rem .7rem; text-align: right; white-space: nowrap; border-bottom: 1px solid #ddd }
th:first-child, td:first-child { text-align: left }
.gallery, .gallery div { display: flex; flex-wrap: wrap; gap: .3rem 1.5rem; margin-bottom: .6rem }
.gallery div { gap: .4rem }
.gallery h3 { font-size: 1em; margin: .2rem 0 }
figure { margin: 0; width: 112px; font-size: 11px; overflow-wrap: anywhere }
summary { cursor: pointer; font-weight: 600; margin: .5rem 0 }
</style>
<h1>{{ title }}</h1>
{% for part in parts %}
  {% if part.kind == "heading" %}
<h2>{{ part.text }}</h2>
  {% elif part.kind == "text" %}
<p>{{ part.text }}</p>
  {% elif part.kind == "table" %}
<details{{ " open" if part.shown else "" }}><summary>{{ part.title }}</summary>
<div class="table"><table>
<tr>{% for cell in part.header %}<th>{{ cell }}</th>{% endfor %}</tr>
    {% for row in part.rows %}
<tr>{% for cell in row %}<td>{{ cell }}</td>{% endfor %}</tr>
    {% endfor %}
</table></div></details>
  {% elif part.kind == "figure" %}
<img alt="{{ part.description }}" src="data:image/png;base64,{{ part.png }}">
  {% elif part.kind == "gallery" %}
<div class="gallery">
    {% for title, pictures in part.groups %}
<section><h3>{{ title }}</h3><div>
      {% for name, jpeg in pictures %}
<figure>
        {% if jpeg %}
<img alt="" src="data:image/jpeg;base64,{{ jpeg }}">
        {% endif %}
<figcaption>{{ name }}</figcaption></figure>
      {% endfor %}
</div></section>
    {% endfor %}
</div>
  {% endif %}
{% endfor %}
</html>
"""
_ENVIRONMENT = Environment(
    autoescape=True, undefined=StrictUndefined, trim_blocks=True, lstrip_blocks=True, keep_trailing_newline=True
)


class Page:
    """A page that is built from top to bottom, and needs no other file.

    Args:
        title: the page's title and first heading.
    """

    def __init__(self, title: str) -> None:
        self.title = title
        self.parts: list[dict[str, Any]] = []

    def text(self, text: str) -> None:
        """Add a paragraph of `text`."""
        self.parts.append({"kind": "text", "text": text})

    def section(self, title: str, text: str) -> None:
        """Add the heading `title`, and a paragraph of `text`."""
        self.parts.append({"kind": "heading", "text": title})
        self.text(text)

    def table(self, title: str, header: Sequence[str], rows: Iterable[Sequence[str]], shown: bool = True) -> None:
        """Add a table that the reader can fold away.

        Args:
            title: what stands above it.
            header: the columns' names.
            rows: each row's cells.
            shown: whether it starts unfolded.
        """
        self.parts.append({"kind": "table", "title": title, "header": header, "rows": list(rows), "shown": shown})

    def figure(self, figure: Figure, description: str) -> None:
        """Add a chart.

        Args:
            figure: the chart, which is drawn now.
            description: for a reader who cannot see it.
        """
        picture = io.BytesIO()
        figure.savefig(picture, format="png", dpi=100, metadata={"Software": None})
        png = base64.b64encode(picture.getvalue()).decode()
        self.parts.append({"kind": "figure", "description": description, "png": png})

    def gallery(self, groups: Mapping[str, Sequence[tuple[str, str | None]]]) -> None:
        """Add groups of thumbnails, side by side.

        Args:
            groups: by title, each picture's caption and its JPEG in base64, or None if it has no picture.
        """
        self.parts.append({"kind": "gallery", "groups": list(groups.items())})

    def write(self, path: PathLike) -> None:
        """Write the page to the file `path`, whole or not at all."""
        html = _ENVIRONMENT.from_string(_TEMPLATE).render(title=self.title, parts=self.parts)
        with atomic_write(path, ending=".html") as stream:
            stream.write(html.encode(errors="replace"))
