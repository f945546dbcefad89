"""Cut a model in two, and run the halves as ranks of torch.distributed. torch is imported only when needed."""

from delegate_sdk.distributed.cutting import Halves, cut
from delegate_sdk.distributed.link import LinkError
from delegate_sdk.distributed.ranks import Receiver, Sender, as_tensor

__all__ = ["Halves", "LinkError", "Receiver", "Sender", "as_tensor", "cut"]
