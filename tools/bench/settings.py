"""Holds the settings that all sides of a benchmark share."""

import dataclasses

OURS, PYTORCH, STOCK, OPENVINO = "ortgrad", "pytorch", "ort", "openvino"
PEERS = (PYTORCH, STOCK, OPENVINO)
LAYOUTS = ("nchw", "nhwc")


@dataclasses.dataclass(frozen=True)
class Settings:
    threads: int
    seconds: float  # How long each side runs.
    gpu: int | None = None
    precision: str | None = None
    math: str | None = None
    peers: tuple[str, ...] = PEERS

    @property
    def device(self) -> str:
        return "cpu" if self.gpu is None else f"cuda:{self.gpu}"
