"""The built-in workloads. All have the models' real widths; the small ones suit a CPU."""

from . import breadth, minimax_m3, ple, step5

SIZES = {
    "small": [*minimax_m3.SMALL, *step5.SMALL, *ple.SMALL],
    "production": [*minimax_m3.PRODUCTION, *step5.PRODUCTION, *ple.PRODUCTION],
    "breadth": breadth.BREADTH,
}
