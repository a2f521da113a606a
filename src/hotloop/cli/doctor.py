"""`hotloop doctor`."""

from dataclasses import dataclass

from hotloop.kernels import kernel_name, kernels_for, reference
from hotloop.kernels.selfcheck import disagreement
from hotloop.runtime.devices import describe_device, free_bytes, resolve_device
from hotloop.training.run_folder import versions


@dataclass(frozen=True)
class Doctor:
    """Show the versions, device and kernels in use, and run the kernels' self-check."""

    device: str = "auto"
    """auto, cpu, cuda or cuda:N."""

    def run(self) -> int:
        device = resolve_device(self.device)
        kernels = kernels_for(device)
        wrong = disagreement(kernels, device)
        fell_back = kernels is reference and device.type in ("cpu", "cuda")
        rows = {
            **versions(),
            "device": f"{describe_device(device)}, {free_bytes(device) / 2**30:.1f} GiB free",
            "kernels": kernel_name(kernels) + (" (the slow fallback)" if fell_back else ""),
            "self-check": "passed" if wrong is None else f"FAILED: {wrong} differ from the reference's",
        }
        print("\n".join(f"{name:<12}{value}" for name, value in rows.items()))
        return int(fell_back or wrong is not None)
