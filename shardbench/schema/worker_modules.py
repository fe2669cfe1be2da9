"""The names of worker modules that are imported by name: by the fork server to preload them, and then by a rank."""

LORA_MODULE = "shardbench.worker.workload.lora"


def driver_module(driver: str) -> str:
    return f"shardbench.worker.drivers.{driver}"
