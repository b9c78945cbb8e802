"""Train with Horovod and PyTorch.

    rankrun -np 4 -H n1:2,n2:2 python examples/horovod_torch.py

Each rank takes its share of one batch, so the final loss is the same for any number of ranks that divides it.
"""

import horovod.torch as hvd
import torch
from torch import nn

BATCH, STEPS = 96, 40

hvd.init()
torch.manual_seed(0)
inputs = torch.randn(STEPS, BATCH, 16)
targets = inputs @ torch.randn(16, 1)

torch.manual_seed(hvd.rank())  # the broadcast is what makes the ranks' weights equal
model = nn.Sequential(nn.Linear(16, 32), nn.Tanh(), nn.Linear(32, 1))
optimizer = torch.optim.SGD(model.parameters(), lr=0.02, momentum=0.5)
optimizer = hvd.DistributedOptimizer(optimizer, named_parameters=model.named_parameters())
hvd.broadcast_parameters(model.state_dict(), root_rank=0)
hvd.broadcast_optimizer_state(optimizer, root_rank=0)

share = slice(hvd.rank(), None, hvd.size())
for step in range(STEPS):
    optimizer.zero_grad()
    loss = nn.functional.mse_loss(model(inputs[step, share]), targets[step, share])
    loss.backward()
    optimizer.step()
    if step % 10 == 0:
        print(f"step {step} loss {hvd.allreduce(loss.detach(), name='loss').item():.4f}")

final = nn.functional.mse_loss(model(inputs[0]), targets[0]).item()
print(f"rank {hvd.rank()} of {hvd.size()}: final loss {final:.6f}")
