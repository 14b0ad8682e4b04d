"""What host code needs to know about the GPU that a tensor is on."""

from functools import cache
from typing import NamedTuple

import torch


class Card(NamedTuple):
    arch: str
    compute_units: int


@cache
def card(device: int) -> Card:
    properties = torch.cuda.get_device_properties(device)
    return Card(properties.gcnArchName.partition(":")[0], properties.multi_processor_count)
