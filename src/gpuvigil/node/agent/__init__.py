"""The agent's main process. It never loads NVML: only its worker processes do."""
