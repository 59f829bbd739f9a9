import torch
from slow_parts import CASE, decode_image

BATCH = 4


class Images(torch.utils.data.Dataset):
    def __init__(self, size=10**6):
        self.size = size

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        return {"x": torch.full((16,), decode_image(index, BATCH) % 7 / 7)}


def loader():
    return torch.utils.data.DataLoader(Images(), BATCH, num_workers=CASE["workers"])
