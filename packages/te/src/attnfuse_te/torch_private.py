"""Every private name of torch's that this package uses, and why no public one will do."""

from typing import Any, ClassVar

import torch
from torch._library.effects import EffectType

# For a custom op's `register_effect`, which is public, although the type that it takes is not.
ORDERED_EFFECT = EffectType.ORDERED


class ModuleWithIgnoredState(torch.nn.Module):
    """Loads a state dict, strictly too, as though the keys in `_ignored_state` were not in it.

    The public hook for this is stored on each instance, so a pickled module may lack it.
    """

    _ignored_state: ClassVar[tuple[str, ...]] = ()

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *rest: Any) -> None:
        for key in self._ignored_state:
            state_dict.pop(prefix + key, None)  # This dictionary is torch's copy of the caller's.
        super()._load_from_state_dict(state_dict, prefix, *rest)
