"""Code that runs on a GPU node and reads its driver, NVML and kernel log."""
