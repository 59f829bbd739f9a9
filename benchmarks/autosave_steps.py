"""What autosave and should_stop add to a step, on a model so small that nothing could hide it."""

import statistics

from timing import started_job
from harness import TRAIN, settings

ROUNDS = 5
SCRIPT = """
    import json, statistics, time, timeit, lightning, torch, transformers
    torch.set_num_threads(1)
    class Model(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.line, self.times = torch.nn.Linear(4, 1), []
        def forward(self, x):
            self.times.append(time.perf_counter())
            return {"loss": self.line(x).square().mean()}
        def training_step(self, batch):
            return self(**batch)
        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.01)
        def step_seconds(self):
            return statistics.median(b - a for a, b in zip(self.times, self.times[1:]))
    rows, models = [{"x": torch.ones(4)}] * 3000, {"Trainer": Model(), "Lightning": Model()}
    given = {"save_strategy": "no", "logging_strategy": "no", "disable_tqdm": True, "use_cpu": True}
    arguments = transformers.TrainingArguments("/opt/ml/checkpoints", per_device_train_batch_size=1, num_train_epochs=1, **given)
    transformers.Trainer(models["Trainer"], arguments, train_dataset=rows).train()
    lightning.Trainer(max_epochs=1, barebones=True).fit(models["Lightning"], torch.utils.data.DataLoader(rows))
    import trainlaunch
    trainlaunch.should_stop()
    call = timeit.timeit(lambda: trainlaunch.should_stop(), number=10**6) / 10**6
    print("RECORD", json.dumps({"should_stop": call, **{n: m.step_seconds() for n, m in models.items()}}))
"""  # noqa: E501


def measure(autosave):
    with started_job({"t.py": SCRIPT}, settings(autosave=autosave), 1, lambda _: [TRAIN]) as job:
        return job.succeeds().records()[0]


if __name__ == "__main__":
    found = {True: [], False: []}
    for number in range(ROUNDS):
        for autosave in sorted(found, reverse=number % 2 == 1):
            found[autosave].append(measure(autosave))
    for name in found[True][0]:
        for autosave, rounds in found.items():
            times = sorted(1e6 * one[name] for one in rounds)
            spread = f"{times[0]:.1f} to {times[-1]:.1f}"
            print(f"{name}, autosave={autosave}: {statistics.median(times):.1f} µs ({spread})")
