"""The prototype ops' Triton kernels: distances, then a head on each row of them, then gradients.

Products are taken about a robust centre of the prototypes. Pairs that are close beside their distance
from it would still cancel, so they are redone by plain differences. The distance of a pair whose
gradient needs that too is stored negated.
"""

import triton
import triton.language as tl

from lowshot_ext._triton import dot, entry, load_tile, store_tile, tile_of

# Shares of |q|^2 + |p|^2. A gradient cancels only as the root of what a distance does.
_DISTANCE_CANCELS, _GRADIENT_CANCELS = tl.constexpr(1 / 8), tl.constexpr(1 / 128)
_STEP, _LAST = tl.constexpr(32), tl.constexpr(2**31 - 1)


@triton.jit
def _centre(prototypes: tl.tensor, k: tl.tensor, classes: tl.tensor, dimensions: tl.tensor) -> tl.tensor:
    """The coordinate-wise median of the first, middle and last prototype."""
    a = tl.load(prototypes + k, k < dimensions, 0)
    b = tl.load(prototypes + (classes // 2).to(tl.int64) * dimensions + k, k < dimensions, 0)
    c = tl.load(prototypes + (classes - 1).to(tl.int64) * dimensions + k, k < dimensions, 0)
    median = tl.maximum(tl.minimum(a, b), tl.minimum(tl.maximum(a, b), c))
    return tl.where(tl.abs(median) < float("inf"), median, 0)[None, :]


@entry
def distances(
    queries: tl.tensor,
    prototypes: tl.tensor,
    out: tl.tensor,
    rows: tl.int32,
    classes: tl.int32,
    dimensions: tl.int32,
    ROWS: tl.constexpr,
    CLASSES: tl.constexpr,
) -> None:
    episode, i, j = tile_of(rows, classes, ROWS, CLASSES)
    queries += episode * rows * dimensions
    prototypes += episode * classes * dimensions
    products = tl.zeros((ROWS, CLASSES), out.dtype.element_ty)
    q_squares, p_squares = tl.zeros((ROWS, _STEP), products.dtype), tl.zeros((CLASSES, _STEP), products.dtype)
    for start in range(0, dimensions, _STEP):
        k = start + tl.arange(0, _STEP)
        centre = _centre(prototypes, k, classes, dimensions)
        q = load_tile(queries, i, k, rows, dimensions) - centre
        p = load_tile(prototypes, j, k, classes, dimensions) - centre
        products = dot(q, tl.trans(p), products)
        q_squares += q * q
        p_squares += p * p
    norms = tl.sum(q_squares, 1)[:, None] + tl.sum(p_squares, 1)[None, :]
    found = norms - 2 * products

    # Each round redoes one pair of every row. Classes that are well apart need one round.
    redo = ~(found >= norms * _DISTANCE_CANCELS) & (i[:, None] < rows) & (j[None, :] < classes)
    waiting = tl.where(redo, j[None, :], _LAST)
    for _round in range(0, tl.max(tl.sum(redo.to(tl.int32), 1))):
        partner, squares = tl.min(waiting, 1), tl.zeros((ROWS, _STEP), products.dtype)
        for start in range(0, dimensions, _STEP):
            k = start + tl.arange(0, _STEP)
            gap = load_tile(queries, i, k, rows, dimensions) - load_tile(prototypes, partner, k, classes, dimensions)
            squares += gap * gap
        done = j[None, :] == partner[:, None]
        found, waiting = tl.where(done, tl.sum(squares, 1)[:, None], found), tl.where(done, _LAST, waiting)
    marked = tl.where(found < norms * _GRADIENT_CANCELS, -found, found)
    store_tile(out + episode * rows * classes, i, j, rows, classes, marked)


@entry
def head(
    marked: tl.tensor,
    scale_at: tl.tensor,
    number: tl.float64,
    labels: tl.tensor,
    given: tl.tensor,
    factors: tl.tensor,
    factor: tl.float64,
    scores: tl.tensor,
    losses: tl.tensor,
    weights: tl.tensor,
    by_scale: tl.tensor,
    rows: tl.int32,
    classes: tl.int32,
    NORMALISE: tl.constexpr,
    ROWS: tl.constexpr,
    CLASSES: tl.constexpr,
) -> None:
    """Turns rows of distances into whichever of `scores`, `losses`, `weights` and `by_scale` are not None.

    With t the rows of `given`, or one-hot `labels`, a loss is -sum(t * scores). `weights` is twice the
    derivative by each distance of factor * factors * sum(t * scores), which covers every backward.
    """
    real: tl.constexpr = marked.dtype.element_ty
    i = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    scale = tl.full((), number, real) if scale_at is None else tl.load(scale_at)
    best, log_total, mass = tl.zeros((ROWS,), real), tl.zeros((ROWS,), real), tl.zeros((ROWS,), real)
    if NORMALISE:
        # An online softmax. Logits are taken relative to the best distance before scaling, which rounds least.
        sign, total = tl.where(scale < 0, -1.0, 1.0).to(real), tl.zeros((ROWS,), real)
        best = tl.abs(tl.load(marked + i.to(tl.int64) * classes, i < rows, 0))
        for start in range(0, classes, CLASSES):
            j = start + tl.arange(0, CLASSES)
            inside, distance = j[None, :] < classes, tl.abs(load_tile(marked, i, j, rows, classes))
            better = sign * tl.min(sign * tl.where(inside & (distance == distance), distance, best[:, None]), 1)
            better = sign * tl.minimum(sign * better, sign * best)
            terms = tl.where(inside, tl.exp((better[:, None] - distance) * scale), 0)
            best, total = better, total * tl.exp((better - best) * scale) + tl.sum(terms, 1)
            if given is not None:
                mass += tl.sum(load_tile(given, i, j, rows, classes), 1)
        log_total = tl.log(total)

    loss, slope = tl.zeros((ROWS,), real), tl.zeros((ROWS,), real)
    if labels is not None:
        label = tl.load(labels + i, i < rows, 0)
        mass = tl.where((label >= 0) & (label < classes), 1.0, float("nan")).to(real)
        loss = mass - 1
    row_factor = tl.zeros((ROWS,), real) + tl.full((), factor, real)
    if factors is not None:
        row_factor *= tl.load(factors + i, i < rows, 0)
    for start in range(0, classes, CLASSES):
        j = start + tl.arange(0, CLASSES)
        inside, closer = j[None, :] < classes, best[:, None] - tl.abs(load_tile(marked, i, j, rows, classes))
        score = closer * scale - log_total[:, None]
        if scores is not None:
            store_tile(scores, i, j, rows, classes, score)
        else:
            if labels is not None:
                target = (j[None, :] == label[:, None]).to(real)
            else:
                target = load_tile(given, i, j, rows, classes)
            loss -= tl.sum(tl.where(inside & ((target != 0) | (score != score)), target * score, 0), 1)
            if weights is not None:
                if NORMALISE:
                    target -= tl.exp(score) * mass[:, None]
                by_logit = tl.where(inside, target * row_factor[:, None], 0)
                store_tile(weights, i, j, rows, classes, by_logit * (-2 * scale))
                slope += tl.sum(by_logit * closer, 1)
    if losses is not None:
        tl.store(losses + i, loss, i < rows)
    if by_scale is not None:
        tl.store(by_scale + i, slope, i < rows)


@entry
def nearest(
    marked: tl.tensor,
    out: tl.tensor,
    indices: tl.tensor,
    rows: tl.int32,
    classes: tl.int32,
    k: tl.int32,
    ROWS: tl.constexpr,
    CLASSES: tl.constexpr,
) -> None:
    """Pass r finds the first (distance, class) that comes after that of pass r - 1. NaN comes last."""
    i = (tl.program_id(0) * ROWS + tl.arange(0, ROWS)).to(tl.int64)
    last, last_at = tl.full((ROWS, 1), -1, out.dtype.element_ty), tl.zeros((ROWS, 1), tl.int32)
    for rank in range(0, k):
        best, best_at = tl.full((ROWS, CLASSES), float("inf"), last.dtype), tl.full((ROWS, CLASSES), _LAST, tl.int32)
        for start in range(0, classes, CLASSES):
            j = start + tl.arange(0, CLASSES)
            key = tl.abs(load_tile(marked, i, j, rows, classes))
            key = tl.where(key == key, key, float("inf"))
            later = (j[None, :] < classes) & ((key > last) | ((key == last) & (j[None, :] > last_at)))
            take = later & ((key < best) | (best_at == _LAST))
            best, best_at = tl.where(take, key, best), tl.where(take, j[None, :], best_at)
        last = tl.min(best, 1)[:, None]
        at = tl.min(tl.where(best == last, best_at, _LAST), 1)
        last_at = at[:, None]
        tl.store(out + i * k + rank, tl.abs(tl.load(marked + i * classes + at, i < rows)), i < rows)
        tl.store(indices + i * k + rank, at, i < rows)


@triton.jit
def _pairs(
    matrix: tl.tensor, own: tl.tensor, other: tl.tensor, rows: tl.tensor, classes: tl.tensor, BY_CLASS: tl.constexpr
) -> tl.tensor:
    if BY_CLASS:
        return tl.trans(load_tile(matrix, other, own, rows, classes))
    else:
        return load_tile(matrix, own, other, rows, classes)


@entry
def gradient(
    queries: tl.tensor,
    prototypes: tl.tensor,
    marked: tl.tensor,
    weights: tl.tensor,
    out: tl.tensor,
    episodes: tl.int32,
    rows: tl.int32,
    classes: tl.int32,
    dimensions: tl.int32,
    span: tl.int32,
    BY_CLASS: tl.constexpr,
    OWN: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    """out[part, episode, i] = sum_j weight (own_i - other_j), over the `span` others of that part.

    The own rows are the queries, or with BY_CLASS the prototypes.
    """
    own_count, other_count = (classes if BY_CLASS else rows), (rows if BY_CLASS else classes)
    which, i, k = tile_of(own_count, dimensions, OWN, WIDTH)
    episode, begin = which % episodes, (which // episodes).to(tl.int32) * span
    end = tl.minimum(begin + span, other_count)
    queries += episode * rows * dimensions
    prototypes += episode * classes * dimensions
    marked += episode * rows * classes
    weights += episode * rows * classes
    owns, others = (prototypes if BY_CLASS else queries), (queries if BY_CLASS else prototypes)
    centre, own = _centre(prototypes, k, classes, dimensions), load_tile(owns, i, k, own_count, dimensions)

    total, mass = tl.zeros((OWN, WIDTH), own.dtype), tl.zeros((OWN, _STEP), own.dtype)
    any_close = tl.zeros((OWN, _STEP), tl.int1)
    for start in range(begin, end, _STEP):
        j = start + tl.arange(0, _STEP)
        weight = _pairs(weights, i, j, rows, classes, BY_CLASS)
        close = (_pairs(marked, i, j, rows, classes, BY_CLASS) <= 0) & (weight != 0)
        weight = tl.where(close, 0, weight)
        total = dot(weight, centre - load_tile(others, j, k, other_count, dimensions), total)
        mass += weight
        any_close |= close
    total += tl.sum(mass, 1)[:, None] * (own - centre)

    if tl.max(any_close.to(tl.int32)) > 0:
        for start in range(begin, end, _STEP):
            j = start + tl.arange(0, _STEP)
            weight = _pairs(weights, i, j, rows, classes, BY_CLASS)
            close = (_pairs(marked, i, j, rows, classes, BY_CLASS) <= 0) & (weight != 0)
            waiting = tl.where(close, j[None, :], _LAST)
            for _round in range(0, tl.max(tl.sum(close.to(tl.int32), 1))):
                partner = tl.min(waiting, 1)
                done = j[None, :] == partner[:, None]
                gap = own - load_tile(others, partner, k, other_count, dimensions)
                total += tl.sum(tl.where(done, weight, 0), 1)[:, None] * gap
                waiting = tl.where(done, _LAST, waiting)
    store_tile(out + which * own_count * dimensions, i, k, own_count, dimensions, total)


@entry
def class_means(
    by_row: tl.tensor,
    by_class: tl.tensor,
    order: tl.tensor,
    bounds: tl.tensor,
    rows: tl.int32,
    classes: tl.int32,
    dimensions: tl.int32,
    BACK: tl.constexpr,
    CLASSES: tl.constexpr,
    RUN: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    """Means of rows in float64, or with BACK their gradient. Class c has rows order[bounds[c] : bounds[c + 1]]."""
    episode, c, k = tile_of(classes, dimensions, CLASSES, WIDTH)
    by_row += episode * rows * dimensions
    by_class += episode * classes * dimensions
    bounds += episode * (classes + 1)
    # Rows with labels out of range join the outer classes, and make their whole episode NaN.
    valid = (tl.load(bounds) == 0) & (tl.load(bounds + classes) == rows)
    begin = tl.where(c == 0, 0, tl.load(bounds + c, c < classes, 0))
    count = tl.where(c == classes - 1, rows, tl.load(bounds + c + 1, c < classes, 0)) - begin
    divisor = tl.where(valid, tl.maximum(count, 1).to(tl.float64), float("nan"))[:, None]
    if BACK:
        share = load_tile(by_class, c, k, classes, dimensions).to(tl.float64) / divisor
    sums = tl.zeros((CLASSES, RUN, WIDTH), tl.float64)
    for start in range(0, tl.max(count), RUN):
        rank = start + tl.arange(0, RUN)[None, :]
        present = rank < count[:, None]
        row = tl.load(order + episode * rows + begin[:, None] + rank, present, 0)
        cells, inside = (
            by_row + row[:, :, None] * dimensions + k[None, None, :],
            present[:, :, None] & (k < dimensions)[None, None, :],
        )
        if BACK:
            tl.store(cells, share[:, None, :], inside)
        else:
            sums += tl.load(cells, inside, 0).to(tl.float64)
    if not BACK:
        store_tile(by_class, c, k, classes, dimensions, tl.sum(sums, 1) / divisor)
