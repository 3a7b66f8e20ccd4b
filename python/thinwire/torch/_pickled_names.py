"""Keeps loading models that a release saved whole, with ``torch.save(model)``.

Such a pickle refers to Thinwire's hooks by module and name. The modules that have moved since are
registered here under their old paths.
"""

import sys
from types import ModuleType

from thinwire.torch import _ddp
from thinwire.torch._hooks import NO_OP
from thinwire.torch._store.trainer import _Guard

vars(_ddp).update(_Absent=lambda: NO_OP, _on_bucket=NO_OP)
_trainer = sys.modules["thinwire.torch._trainer"] = ModuleType("thinwire.torch._trainer")
vars(_trainer).update(_Guard=_Guard)
