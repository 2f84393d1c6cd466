"""The named models' sizes. It imports no torch, so that names are checked before anything loads."""

from dataclasses import dataclass, replace


@dataclass(frozen=True)
class Architecture:
    family: str  # vit, gpt, llama or resnet
    depth: int  # blocks
    width: int
    heads: int = 1
    reversible: bool = False
    patch: int | None = None  # by default 16, or a quarter of a small image's side
    dropout: float = 0.0
    drop_path: float = 0.0  # at the last block; it rises linearly from 0
    tied: bool = True
    stream: str = "exact"
    fraction_bits: int | str = "auto"
    branch_chunks: int = 1
    mlp_ratio: float = 3.5  # of a Llama: its MLP's width over the model's
    queries_per_key: int = 1  # of a Llama: the heads that share one head of keys and values

    @property
    def is_language_model(self) -> bool:
        return self.family in ("gpt", "llama")

    @property
    def dataset(self) -> str:
        """The data set that it learns from unless another is named."""
        return "text" if self.is_language_model else "digits"

    def patch_for(self, side: int) -> int:
        return self.patch or (16 if side > 64 else max(side // 4, 1))


_ORDINARY = {
    "vit-tiny": Architecture("vit", 4, 64, 4),
    "vit-mini": Architecture("vit", 8, 128, 4),
    "vit-s": Architecture("vit", 12, 384, 6),
    "vit-b": Architecture("vit", 12, 768, 12),
    "vit-l": Architecture("vit", 24, 1024, 16),
    "gpt-tiny": Architecture("gpt", 4, 64, 4),
    "gpt-mini": Architecture("gpt", 8, 128, 4),
    "gpt-s": Architecture("gpt", 12, 768, 12),
    "llama-tiny": Architecture("llama", 4, 64, 2),
    "llama-s": Architecture("llama", 12, 768, 12, mlp_ratio=8 / 3),
    "llama-8b": Architecture("llama", 32, 4096, 32, tied=False, queries_per_key=4),
    "llama-70b": Architecture("llama", 80, 8192, 64, tied=False, queries_per_key=8),
    "resnet-tiny": Architecture("resnet", 6, 16),
}
MODELS = {
    **{
        "rev" + name.removeprefix("res"): replace(sizes, reversible=True) for name, sizes in _ORDINARY.items()
    },
    **_ORDINARY,
}


def ordinary_twin(name: str) -> str:
    return next(twin for twin, sizes in _ORDINARY.items() if sizes == replace(MODELS[name], reversible=False))
