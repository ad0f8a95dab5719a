"""`python -m bures_ops`: which backends work on this machine, and why the others do not."""

import torch

from .selection.table import TABLE, load, refusal, select


def report() -> str:
    gpus = [torch.device("cuda", index) for index in range(torch.cuda.device_count())]
    lines = [f"torch {torch.__version__}"]
    for device in (torch.device("cpu"), *gpus):
        label = torch.cuda.get_device_name(device) if device in gpus else f"{torch.get_num_threads()} threads"
        lines.append(f"{device} ({label}): auto takes {select('auto', device).name}")
        for name in TABLE:
            backend = load(name)
            reason = refusal(name, device)
            verdict = f"usable: {backend.describe()}" if reason is None else f"not usable: {reason}"
            lines.append(f"  {name:<7}{verdict}")
    if not gpus:
        lines.append("no CUDA device found")
    return "\n".join(lines)


if __name__ == "__main__":
    print(report())
