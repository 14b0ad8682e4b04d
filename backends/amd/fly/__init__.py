"""FlyDSL kernels for gfx942 and gfx950. Importing any module here imports FlyDSL."""
