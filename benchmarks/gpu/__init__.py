"""The parts of on_gpu.py. Only `in_keras` and `in_torch` need more than NumPy."""
