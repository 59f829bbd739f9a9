import os
import pathlib

import common
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.fsdp import fully_shard

import trainlaunch

model, folder = common.network(), pathlib.Path(common.CHECKPOINTS)
fully_shard(model, mesh=dist.init_device_mesh("cpu", (int(os.environ["WORLD_SIZE"]),)))
optimizer = torch.optim.Adam(model.parameters(), 1e-4)


def state():
    return dict(zip(("model", "optimizer"), get_state_dict(model, optimizer)))


done = max((int(path.name[5:]) for path in folder.glob("step-*")), default=0)
# It makes the optimizer's state by a step of its own, which every run must have alike.
saved = state()
if done:
    dcp.load(saved, checkpoint_id=folder / f"step-{done}")
    set_state_dict(
        model, optimizer, model_state_dict=saved["model"], optim_state_dict=saved["optimizer"]
    )
for step in range(done + 1, common.STEPS + 1):
    common.loss_at(model, step, dist.get_rank()).backward()
    optimizer.step()
    optimizer.zero_grad()
    common.step_done(step)
    is_stopping = trainlaunch.should_stop()
    if is_stopping or step % common.SAVE_STEPS == 0:
        dcp.save(state(), checkpoint_id=folder / f"step-{step}")
    if is_stopping:
        break
else:
    weights = [parameter.full_tensor() for parameter in model.parameters()]
    if dist.get_rank() == 0:
        common.save_weights(weights)
dist.destroy_process_group()
