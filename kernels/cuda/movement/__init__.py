"""The standard operators that only move data. The provider describes each as strided copies."""

from ortgrad.kernels.cuda.movement.moves import Move, plan_moves

__all__ = ["Move", "plan_moves"]
