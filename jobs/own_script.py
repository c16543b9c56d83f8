"""An ordinary torchrun script, which knows nothing of the launcher. It fits a line to generated points."""

import argparse
import os

import torch
import torch.distributed as dist

parser = argparse.ArgumentParser()
parser.add_argument("--lr", type=float, required=True)
rate = parser.parse_args().lr

dist.init_process_group("gloo")
torch.manual_seed(dist.get_rank())
line = torch.nn.Linear(1, 1)
model = torch.nn.parallel.DistributedDataParallel(line)
optimizer = torch.optim.SGD(model.parameters(), lr=rate)

for step in range(1, 101):
    x = torch.randn(32, 1)
    loss = torch.nn.functional.mse_loss(model(x), 3 * x + 1)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    if step % 20 == 0 and dist.get_rank() == 0:
        print(f"step {step}: y = {line.weight.item():.3f} x + {line.bias.item():.3f}")

if dist.get_rank() == 0:
    torch.save(line.state_dict(), f"{os.environ.get('LAUNCHER_RUN_DIR', '.')}/line.pt")
dist.barrier()
dist.destroy_process_group()
