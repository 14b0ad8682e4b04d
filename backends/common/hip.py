"""What both of the AMD launchers must know of the HIP runtime."""

WAVE_THREADS = 64
_MOST_THREADS = 2**32 - 1


def require_grid(programs: int, threads: int) -> None:
    """HIP counts the threads along a grid's axis in 32 bits, where CUDA counts the programs."""
    if programs * threads > _MOST_THREADS:
        raise ValueError(
            f"the batch is too large for an AMD GPU: it needs {programs} programs, "
            f"but must need at most {_MOST_THREADS // threads}"
        )
