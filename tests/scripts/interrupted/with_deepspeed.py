import common
import deepspeed
import torch
import torch.distributed as dist

import trainlaunch

deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
model = common.network()
engine, *_ = deepspeed.initialize(
    model=model,
    optimizer=torch.optim.Adam(model.parameters(), 1e-4),
    config={
        "train_micro_batch_size_per_gpu": 4,
        "zero_optimization": {"stage": 2, "reduce_bucket_size": 1_000_000},
    },
)
engine.load_checkpoint(common.CHECKPOINTS)
while engine.global_steps < common.STEPS:
    engine.backward(common.loss_at(engine, engine.global_steps, dist.get_rank()))
    engine.step()
    common.step_done(engine.global_steps)
    is_stopping = trainlaunch.should_stop()
    if is_stopping or engine.global_steps % common.SAVE_STEPS == 0:
        engine.save_checkpoint(common.CHECKPOINTS)
    if is_stopping:
        break
else:
    if dist.get_rank() == 0:
        common.save_weights(model.parameters())
dist.destroy_process_group()
