"""Calls NVML. A call can hang or crash, so this code runs only in a process that may be killed."""
