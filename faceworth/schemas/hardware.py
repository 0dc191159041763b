"""The hardware that a graph needs from its workers."""

from dataclasses import dataclass

from faceworth.schemas.options import Device


@dataclass(frozen=True)
class Hardware:
    """The values of `--device` and `--gpu`.

    Attributes:
        device: The device that runs the networks.
        gpu: Dataflow's GPU, as the user wrote it or as the Dataflow runner has completed it.
        loads_models: Whether a worker process loads networks. If so, a machine must have only one such process.
    """

    device: Device = "auto"
    gpu: str | None = None
    loads_models: bool = True

    @property
    def accelerator(self) -> str | None:
        """The resource hint of the steps that run networks, if the Dataflow runner has converted `gpu` to one."""
        if self.gpu and self.gpu.startswith("type:"):
            return self.gpu
        return None


CPU_WITHOUT_MODELS = Hardware(device="cpu", loads_models=False)
