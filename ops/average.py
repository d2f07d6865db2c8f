"""An exponential moving average of the weights, as `torch.optim.swa_utils.AveragedModel` keeps one."""

from collections.abc import Sequence

from gacc.ops.link import Link
from gacc.ops.shard import Piece
from gacc.ops.torch_private import foreach_lerp_


class MovingAverage:
    """The average of the weights, as one fp32 vector beside each piece's master."""

    def __init__(self, pieces: Sequence[Piece], decay: float, link: Link) -> None:
        self.decay = decay
        self.updates = 0
        self.values = link.vectors([len(piece.master) for piece in pieces])
        self._masters = [piece.master for piece in pieces]
        self.copy_weights()

    def update(self) -> None:
        """Takes in the masters after an applied update. The first copies them."""
        if self.values and self.updates > 0:
            foreach_lerp_(self.values, self._masters, 1 - self.decay)
        else:
            self.copy_weights()
        self.updates += 1

    def copy_weights(self) -> None:
        for value, master in zip(self.values, self._masters, strict=True):
            value.copy_(master)

    def swap(self) -> None:
        """Exchanges the average and the masters, one piece at a time."""
        for value, master in zip(self.values, self._masters, strict=True):
            kept = master.clone()
            master.copy_(value)
            value.copy_(kept)
