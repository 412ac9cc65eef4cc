"""A self-contained HTML page. All text is escaped on its way in."""

import base64
import io
from collections.abc import Iterable, Mapping, Sequence
from html import escape

from matplotlib.figure import Figure

from lowshot.io.atomic import PathLike, atomic_write

_STYLE = """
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
"""


class Page:
    def __init__(self, title: str) -> None:
        self.parts = [
            '<!doctype html><html lang="en"><meta charset="utf-8"><meta name="viewport" content="width=device-width">',
            f"<title>{escape(title)}</title><style>{_STYLE}</style><h1>{escape(title)}</h1>",
        ]

    def text(self, text: str) -> None:
        self.parts.append(f"<p>{escape(text)}</p>")

    def section(self, title: str, text: str) -> None:
        self.parts.append(f"<h2>{escape(title)}</h2>")
        self.text(text)

    def table(self, title: str, header: Sequence[str], rows: Iterable[Sequence[str]], shown: bool = True) -> None:
        def line(cells: Sequence[str], tag: str) -> str:
            return "<tr>" + "".join(f"<{tag}>{escape(cell)}</{tag}>" for cell in cells) + "</tr>"

        body = line(header, "th") + "".join(line(row, "td") for row in rows)
        self.parts.append(f"<details{' open' * shown}><summary>{escape(title)}</summary>")
        self.parts.append(f'<div class="table"><table>{body}</table></div></details>')

    def figure(self, figure: Figure, description: str) -> None:
        picture = io.BytesIO()
        figure.savefig(picture, format="png", dpi=100, metadata={"Software": None})
        source = "data:image/png;base64," + base64.b64encode(picture.getvalue()).decode()
        self.parts.append(f'<img alt="{escape(description)}" src="{source}">')

    def gallery(self, groups: Mapping[str, Sequence[tuple[str, str | None]]]) -> None:
        """Groups side by side, each of names and their base64 JPEG thumbnails."""
        self.parts.append('<div class="gallery">')
        for title, items in groups.items():
            self.parts.append(f"<section><h3>{escape(title)}</h3><div>")
            for name, jpeg in items:
                image = f'<img alt="" src="data:image/jpeg;base64,{jpeg}">' if jpeg else ""
                self.parts.append(f"<figure>{image}<figcaption>{escape(name)}</figcaption></figure>")
            self.parts.append("</div></section>")
        self.parts.append("</div>")

    def write(self, path: PathLike) -> None:
        with atomic_write(path) as stream:
            stream.write("\n".join([*self.parts, "</html>\n"]).encode(errors="replace"))
