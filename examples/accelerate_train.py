"""Linear regression with Accelerate, with no `accelerate config` and no `accelerate launch`.

rankrun -np 2 examples/accelerate_train.py
"""

import torch
from accelerate import Accelerator
from torch.utils.data import DataLoader, TensorDataset

accelerator = Accelerator()
torch.manual_seed(0)
inputs = torch.randn(41 * 32 * accelerator.num_processes, 8)
loader = DataLoader(TensorDataset(inputs, inputs @ torch.randn(8, 1)), batch_size=32)
model = torch.nn.Linear(8, 1)
model, optimizer, loader = accelerator.prepare(model, torch.optim.SGD(model.parameters(), lr=0.1), loader)

for step, (batch, targets) in enumerate(loader):
    loss = torch.nn.functional.mse_loss(model(batch), targets)
    optimizer.zero_grad()
    accelerator.backward(loss)
    optimizer.step()
    if step % 20 == 0:
        print(f"step {step:3d}  loss {loss.item():.6f}")
print(f"weights {accelerator.unwrap_model(model).weight.sum().item():.6f} on {accelerator.num_processes} ranks")
accelerator.end_training()
