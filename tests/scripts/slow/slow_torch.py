import slow_parts as parts
import torch
import torch.distributed as dist
from slow_data import loader


class Model(torch.nn.Linear):
    def forward(self, x):
        parts.forward_pass()
        return super().forward(x).square().mean()


def save_checkpoint():
    parts.upload_weights()


def evaluate():
    parts.score_batch()


def run_as_a_pipeline():
    activations, last = torch.zeros(4), dist.get_world_size() - 1
    while True:
        if parts.RANK:
            dist.recv(activations, parts.RANK - 1)
        for _ in range(3 if parts.RANK in parts.CASE["victims"] else 1):
            parts.forward_pass()
        if last > parts.RANK:
            dist.send(activations, parts.RANK + 1)
        dist.all_reduce(activations)


def main():
    torch.set_num_threads(1)
    dist.init_process_group("gloo")
    parts.prepare_corpus()
    dist.barrier()
    if parts.has("pipeline"):
        run_as_a_pipeline()
    model = torch.nn.parallel.DistributedDataParallel(Model(16, 16))
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    for step, batch in enumerate(loader(), 1):
        optimizer.zero_grad()
        loss = model(batch["x"])
        loss.backward()
        optimizer.step()
        parts.track_metrics(step)
        if not step % parts.SAVE_STEPS:
            save_checkpoint()
        if not step % parts.EVAL_STEPS:
            evaluate()


main()
