"""DeepSeek V4's sparse attention as a PyTorch operator. The manual is docs/sparse-mla.md."""

from lockstep_mla._library import VERSION as __version__
from lockstep_mla._operators import sparse_mla, workspace_bytes

__all__ = ["__version__", "sparse_mla", "workspace_bytes"]
