"""What each layer will cost, judged from its weights alone, for a cut that is made before any batch is seen.

A weight matrix costs a multiplication for each of its entries at each position (a token, say) that it is
applied to. So the weights give the layers' relative costs as long as all layers see the same positions.
"""

from collections.abc import Sequence

from torch import Tensor, nn

_TABLES = (nn.Embedding, nn.EmbeddingBag)
_CONVOLUTIONS = (nn.Conv1d, nn.Conv2d, nn.Conv3d, nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d)


def multiplications(modules: Sequence[nn.Module]) -> list[int] | None:
    """Return each module's multiplications at one position.

    None if the number of positions seems to change along the model, or if only its two ends have matrices.
    """
    matrices = [_matrices(module, first=index == 0) for index, module in enumerate(modules)]
    multiplying = [index for index, own in enumerate(matrices) if own]
    middle = [modules[index] for index in multiplying[:-1] if index > 0]
    if not middle or _is_pyramid(middle):
        return None
    # A head that scores a table's rows runs at every position. Any other most likely follows a pooling.
    rows = {
        inner.num_embeddings for module in modules for inner in module.modules() if isinstance(inner, _TABLES)
    }
    *body, head = multiplying
    alike = type(modules[head]) is type(modules[body[-1]])
    if not alike and not any(len(matrix) in rows for matrix in matrices[head]):
        matrices[head] = []
    return [1 + sum(matrix.numel() for matrix in own) for own in matrices]


def _matrices(module: nn.Module, first: bool) -> list[Tensor]:
    """Tables are looked up and not multiplied, and so are the first layer's own, such as its positions."""
    return [
        parameter
        for owner in module.modules()
        if not isinstance(owner, _TABLES) and not (first and owner is module and any(owner.children()))
        for parameter in owner.parameters(recurse=False)
        if parameter.dim() > 1
    ]


def _is_pyramid(body: Sequence[nn.Module]) -> bool:
    """Say whether it has convolutions, or blocks of several widths: such models pool as they widen."""
    if any(isinstance(inner, _CONVOLUTIONS) for module in body for inner in module.modules()):
        return True
    blocks = (module for module in body if not isinstance(module, nn.Linear))
    return len({_matrices(block, first=False)[0].shape[-1] for block in blocks}) > 1
