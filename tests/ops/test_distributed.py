"""Two DDP processes get the gradient of one process that sees both halves of the batch."""

import subprocess
import sys
from pathlib import Path

import torch
from torch import nn

import lowshot_ext as ext


class EveryOp(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.convolution, self.scale = nn.Conv1d(3, 6, 3), nn.Parameter(torch.tensor(0.5))
        self.penalty = ext.OrthogonalityPenalty(self)

    def forward(self, rank):
        rows = self.convolution(torch.randn(12, 3, 5, generator=torch.Generator().manual_seed(rank))).flatten(1)
        labels = torch.arange(12) % 3
        prototypes, cov = ext.class_prototypes(rows, labels, 3), ext.covariance(rows[:6])
        terms = (
            ext.prototype_cross_entropy(rows, prototypes, labels, self.scale),
            ext.prototype_logits(rows, prototypes),
            ext.prototype_log_softmax(rows, prototypes, self.scale),
            ext.prototype_topk(rows, prototypes, 2)[0],
            ext.covariance_distance(rows[:6], rows[6:], 2),
            ext.covariance_distance_to(cov, rows[6:], 2),
            ext.ky_fan_norm(cov, 2),
            self.penalty(),
        )
        return sum(term.mean() for term in terms)


def test_two_processes_average_their_gradients(tmp_path):
    workers = [subprocess.Popen([sys.executable, __file__, str(rank), tmp_path]) for rank in range(2)]
    assert [worker.wait(120) for worker in workers] == [0, 0]
    model = EveryOp()
    ((model(0) + model(1)) / 2).backward()
    for rank in range(2):
        torch.testing.assert_close(torch.load(tmp_path / f"{rank}.pt"), [p.grad for p in model.parameters()])


if __name__ == "__main__":
    rank, folder = int(sys.argv[1]), Path(sys.argv[2])
    torch.distributed.init_process_group("gloo", (folder / "store").as_uri(), rank=rank, world_size=2)
    parallel = nn.parallel.DistributedDataParallel(EveryOp())
    for _ in range(2):
        parallel.zero_grad()
        parallel(rank).backward()
    torch.save([p.grad for p in parallel.parameters()], folder / f"{rank}.pt")
    torch.distributed.barrier()
    torch.distributed.destroy_process_group()
