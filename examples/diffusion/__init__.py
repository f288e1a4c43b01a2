"""A small SDXL-style diffusion model, fed by `Loader` under accelerate."""
