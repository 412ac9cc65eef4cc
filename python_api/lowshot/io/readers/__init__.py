"""One reader for each kind of source. Each gives a `Dataset` or an `ImageSet`; `io.sources` chooses among them."""
