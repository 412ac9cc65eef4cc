from html.parser import HTMLParser

import numpy as np
from sklearn.dummy import DummyClassifier

from lowshot import evaluate
from lowshot.reports.page import Page

MARKUP = '"><script>alert(1)</script>{{ 6 * 7 }}'


class Parsed(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags = []
        self.texts = []
        self.feed(path.read_text("utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, text):
        self.texts.append(text)


def test_all_text_on_a_page_stays_text(tmp_path):
    page = Page(MARKUP)
    page.section(MARKUP, MARKUP)
    page.table(MARKUP, [MARKUP], iter([[MARKUP]]))
    page.gallery({MARKUP: [(MARKUP, MARKUP), ("no picture", None)]})
    page.write(tmp_path / "page.html")
    parsed = Parsed(tmp_path / "page.html")
    assert parsed.texts.count(MARKUP) == 9
    assert [attributes["src"] for tag, attributes in parsed.tags if tag == "img"] == [
        "data:image/jpeg;base64," + MARKUP
    ]
    assert "script" not in dict(parsed.tags)


def test_the_report_is_whole_and_keeps_names_as_text(classes, tmp_path):
    x, y = classes([21] * 8)
    names = np.array([*"abcdef", "<script>", "_$\\x$ 猫"])
    np.savez(tmp_path / "<script>.npz", features=x, labels=names[y])
    methods = {"_$\\x$ <script>/": "cpaan", "guess": DummyClassifier()}
    options = {"base_classes": list("abcdef"), "episodes": 2, "trials": 2, "checkpoints": tmp_path / "saved"}
    results = evaluate(tmp_path / "<script>.npz", None, methods, report=tmp_path / "report.html", **options)

    parsed = Parsed(tmp_path / "report.html")
    assert "script" not in dict(parsed.tags)
    assert [attributes["src"][:15] for tag, attributes in parsed.tags if tag == "img"] == ["data:image/png;"] * 5
    assert results.methods[2:] == ["_$\\x$ <script>/:sampling=hard", "_$\\x$ <script>/:sampling=uniform"]
    assert set(results.methods) < set(parsed.texts)
    assert f"{results.accuracy('guess', 5, 'base among all top-5')}" in parsed.texts
    assert len(list((tmp_path / "saved").iterdir())) == 3
