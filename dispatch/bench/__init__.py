"""The timer and its workloads: how close each backend comes to what the hardware allows."""

from ._hardware import Hardware, measure_hardware
from ._harness import Result, measure
from ._interfaces import INTERFACES
from ._report import Report
from ._staged import Staged, Steps
from ._workload import Call, Workload
from .workloads import SIZES

__all__ = [
    "INTERFACES",
    "SIZES",
    "Call",
    "Hardware",
    "Report",
    "Result",
    "Staged",
    "Steps",
    "Workload",
    "measure",
    "measure_hardware",
]
