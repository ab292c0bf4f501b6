"""The rows of the benchmark, and what is known of the hardware."""

from dataclasses import dataclass
from typing import Literal

COLUMNS = ("machine", "model", "work", "Lockstep", "peer", "its best setting", "ratio", "of the limit")
DECODE_TOKENS = 128
VERIFIED_ROWS = 16


@dataclass(frozen=True)
class Model:
    """Its size and type are as support.random_gguf takes them."""

    name: str
    size: str
    file_type: str
    gflop: float  # to prefill a token of a short prompt
    card_gb: int = 0  # below which its rows run only if they are asked for


@dataclass(frozen=True)
class Row:
    """`tokens` is the prompt of a prefill, and otherwise the context."""

    model: Model
    kind: Literal["decode", "prefill", "verify", "cycle"]
    tokens: int = 0
    streams: int = 1
    math: str | None = None

    @property
    def is_cost(self) -> bool:
        """In decode steps, so that lower is better. The others are in tokens/s."""
        return self.kind in ("verify", "cycle")

    @property
    def work(self) -> str:
        name = {
            "decode": "decode" + f", {self.streams} streams" * (self.streams > 1),
            "prefill": f"prefill {self.tokens:,}",
            "verify": f"verify {VERIFIED_ROWS} rows",
            "cycle": "DFlash cycle",
        }[self.kind]
        name += f" at {self.tokens:,}" * (self.tokens > 0 and self.kind != "prefill")
        return name + f", `{self.math}`" * bool(self.math)


@dataclass(frozen=True)
class Limits:
    gb_per_second: float | None = None
    tflops: float | None = None


# As measured by a reading kernel and by cuBLAS.
KNOWN_CARDS = {"H100 80GB HBM3": Limits(3175, 700), "H200": Limits(4500, 700)}

Q4, Q8, BF16 = (Model(f"Qwen3-8B {kind}", "8b", kind, 14.9) for kind in ("Q4_K_M", "Q8_0", "BF16"))
SMALL_Q8, SMALL_Q4 = (Model(f"Qwen3-0.6B {kind}", "0.6b", kind, 0.94) for kind in ("Q8_0", "Q4_K_M"))
HYBRID = Model("Qwen3.5-27B Q4_K_M", "27b", "Q4_K_M", 49.5)
FLASH = Model("V4 Flash q2", "flash43", "q2", 29.2, card_gb=100)
DFLASH = Model("DFlash", "8b-dflash", "BF16", 0)

GPU_ROWS = [
    Row(Q4, "decode"),
    Row(Q4, "decode", 8192),
    Row(Q4, "decode", 512, streams=8),
    Row(Q4, "decode", 512, streams=32),
    Row(Q4, "prefill", 2048),
    Row(Q4, "verify", 512),
    Row(Q4, "decode", math="portable"),
    Row(Q4, "prefill", 2048, math="portable"),
    Row(Q8, "decode"),
    Row(BF16, "decode"),
    Row(BF16, "prefill", 2048),
    Row(BF16, "verify", 512),
    Row(BF16, "cycle", 512),
    Row(SMALL_Q8, "decode"),
    Row(HYBRID, "decode"),
    Row(HYBRID, "prefill", 2048),
    Row(HYBRID, "verify", 512),
    Row(FLASH, "decode"),
    Row(FLASH, "decode", 8192),
    Row(FLASH, "prefill", 2048),
    Row(FLASH, "prefill", 8192),
]
CPU_ROWS = [
    Row(SMALL_Q8, "decode"),
    Row(SMALL_Q8, "prefill", 512),
    Row(SMALL_Q4, "decode"),
    Row(SMALL_Q4, "prefill", 512),
]
