"""The base classes' whole covariances, and the distance of generated rows from them: equation 8 of the paper."""

from collections.abc import Iterable

import torch
from torch import Tensor

from lowshot.errors import InputError
from lowshot_ext import covariance, covariance_distance_to

_MAX_STORED_BYTES = 8 * 2**30
# A pair is solved in the span of its rows if that has at most this fraction of D. Past it, that is no quicker.
_MAX_SPAN_FRACTION = 0.6
# Added to a Gram matrix's diagonal, as a multiple of its trace, so that it has a Cholesky factor at any rank.
_JITTER = 1e-12
_SCALES_TRIED = torch.linspace(0.3, 1, 15).tolist()


class ClassCovariances:
    """Each base class's covariance, computed once before training, and the distance of generated rows from it.

    A class of n rows varies in at most n directions, and k generated rows add k more. Where n + k is well below D,
    each class keeps a basis of its own directions and its covariance in that basis. A pair's eigenproblem then has
    size n + k and the same eigenvalues. Otherwise, and on a GPU, which solves all pairs at once, it keeps D x D.

    Args:
        classes: each base class's points [rows, D], all of them.
        counts: [classes], how many rows each has.
        dimensions: D.
        generated_rows: k, the rows generated for a novel class in an episode.
        device: where the points are.
    """

    def __init__(
        self, classes: Iterable[Tensor], counts: Tensor, dimensions: int, generated_rows: int, device: torch.device
    ) -> None:
        max_rows = int(counts.max())
        in_span = device.type == "cpu" and max_rows + generated_rows <= _MAX_SPAN_FRACTION * dimensions
        size = max_rows + generated_rows if in_span else dimensions
        basis_size = max_rows if in_span else 0
        stored_bytes = torch.float32.itemsize * len(counts) * (size * size + basis_size * dimensions)
        if stored_bytes > _MAX_STORED_BYTES:
            raise InputError(
                f"the covariances of {len(counts):,} base classes of {dimensions:,} features would take "
                f"{stored_bytes / 2**30:.0f} GiB, and the limit is {_MAX_STORED_BYTES // 2**30}; "
                "use the setting covariance_loss=pooled"
            )

        self.scale = 1.0
        self.matrices = torch.zeros(len(counts), size, size, device=device)
        self.bases = torch.zeros(len(counts), basis_size, dimensions, device=device) if in_span else None
        for number, points in enumerate(classes):
            if self.bases is None:
                self.matrices[number] = covariance(points)
                continue
            centred = points.double() - points.double().mean(0)
            basis, coordinates = torch.linalg.qr(centred.T)
            rows = len(points)
            self.bases[number, :rows] = basis.T
            self.matrices[number, :rows, :rows] = covariance(coordinates.T)

    def distances(self, base_classes: Tensor, generated: Tensor, rank: int) -> Tensor:
        """Compares each novel class's generated rows with each of its base classes. Its shapes are static.

        Args:
            base_classes: [N, J], the base classes paired with each novel class.
            generated: [N, k, D], all rows generated for each novel class.
            rank: the m of the Ky Fan m-norm.

        Returns:
            [N, J], differentiable in `generated`.
        """
        row_sets = self.scale * generated
        row_set_of_pair = torch.arange(base_classes.numel(), device=generated.device)
        if self.bases is None:
            row_set_of_pair = row_set_of_pair // base_classes.shape[1]
        else:
            row_sets = _coordinates_in_span(row_sets, self.bases[base_classes]).flatten(0, 1)
        pairs = torch.stack([base_classes.flatten(), row_set_of_pair], 1)
        return covariance_distance_to(self.matrices, row_sets, rank, pairs=pairs).view_as(base_classes)

    def correct_shrinkage(self, base_classes: Tensor, real: Tensor, rank: int) -> None:
        """Sets the factor by which `distances` scales generated rows, so that rows with the real spread come nearest.

        The covariance of a few rows has large eigenvalues by chance, so it comes nearer if the rows are too narrow.

        Args:
            base_classes: as for `distances`.
            real: [N, k, D], real rows of those classes, each less its own class's mean.
            rank: as for `distances`.
        """
        self.scale = 1.0
        self.scale = min(_SCALES_TRIED, key=lambda scale: float(self.distances(base_classes, scale * real, rank).sum()))


def _coordinates_in_span(rows: Tensor, bases: Tensor) -> Tensor:
    """Coordinates [N, J, k, n + k] of rows [N, k, D]: along bases [N, J, n, D], then along what those leave out."""
    centred = (rows - rows.mean(1, keepdim=True))[:, None]
    along_basis = centred @ bases.mT
    left_out = (centred - along_basis @ bases).double()
    # The rows of a Gram matrix's Cholesky factor are the vectors themselves, in an orthonormal basis of their span.
    gram = left_out @ left_out.mT
    diagonal = gram.diagonal(dim1=-2, dim2=-1)
    jitter = _JITTER * diagonal.detach().sum(-1, keepdim=True) + torch.finfo(rows.dtype).tiny
    factor = torch.linalg.cholesky_ex(gram + torch.diag_embed(jitter.expand_as(diagonal))).L
    return torch.cat([along_basis, factor.to(rows.dtype)], -1)
