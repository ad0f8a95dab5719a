"""`python -m bures_ops`: which backends work on this machine, and why the others do not.

On a card it also builds and checks the kernels of the usual problems, so that no first call waits for them.
"""

import warnings

import torch

from .functional import covariance_distance, distance, sqrtm
from .selection.table import TABLE, first_use, load, refusal, select

# Rows and features that reach the float32 kernels of the training loss, and sizes of matrix inputs.
BATCHES = ((32, 16), (64, 2048), (128, 2048), (256, 4096), (512, 1024), (1024, 64), (1024, 128), (2048, 256))
MATRICES = (2, 3, 16, 32, 64, 256)


def warm_up(device: torch.device) -> None:
    for shape in BATCHES:
        real, fake = torch.randn(2, *shape, device=device)
        distance(real, fake.requires_grad_()).backward()
    for d in MATRICES:
        a = torch.eye(d, device=device, requires_grad=True)
        (sqrtm(a).sum() + covariance_distance(a, 2 * a)).backward()


def report() -> str:
    gpus = [torch.device("cuda", index) for index in range(torch.cuda.device_count())]
    lines = [f"torch {torch.__version__}"]
    for device in (torch.device("cpu"), *gpus):
        label = torch.cuda.get_device_name(device) if device in gpus else f"{torch.get_num_threads()} threads"
        lines.append(f"{device} ({label}): auto takes {select('auto', device).name}")
        if device in gpus:
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", "bures_ops takes")  # the lines below say it
                warm_up(device)
        for name in TABLE:
            backend = load(name)
            reason = refusal(name, device)
            verdict = f"usable: {backend.describe()}" if reason is None else f"not usable: {reason}"
            lines.append(f"  {name:<7}{verdict}")
            lines += [f"{'':9}but {failure}" for failure in first_use(backend, device).failed.values()]
    if not gpus:
        lines.append("no CUDA device found")
    return "\n".join(lines)


if __name__ == "__main__":
    print(report())
