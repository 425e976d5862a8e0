"""The DDP hook of the original torch_cgx, for scripts written for it."""

from cgx_utils._hook import CGXState, cgx_hook

__all__ = ["CGXState", "cgx_hook"]
