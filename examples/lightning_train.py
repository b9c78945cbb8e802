"""Linear regression with Lightning, which recognises rankrun as it does torchrun.

rankrun -np 2 examples/lightning_train.py
"""

import os

import lightning
import torch
from torch.utils.data import DataLoader, TensorDataset


class Regression(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.linear = torch.nn.Linear(8, 1)

    def training_step(self, batch, index):
        loss = torch.nn.functional.mse_loss(self.linear(batch[0]), batch[1])
        if index % 20 == 0:
            print(f"step {index:3d}  loss {loss.item():.6f}")
        return loss

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)


torch.manual_seed(0)
inputs = torch.randn(41 * 32 * int(os.environ["WORLD_SIZE"]), 8)
model = Regression()
trainer = lightning.Trainer(
    strategy="ddp",
    devices=int(os.environ["LOCAL_WORLD_SIZE"]),  # Lightning insists that these two match the launcher's
    num_nodes=int(os.environ["GROUP_WORLD_SIZE"]),
    max_epochs=1,
    logger=False,
    enable_checkpointing=False,
    enable_progress_bar=False,
)
trainer.fit(model, DataLoader(TensorDataset(inputs, inputs @ torch.randn(8, 1)), batch_size=32))
print(f"weights {model.linear.weight.sum().item():.6f} on {trainer.world_size} ranks")
