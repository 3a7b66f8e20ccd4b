"""Defines the names needed to load models that earlier releases saved with ``torch.save(model)``.

Such a pickle refers to Thinwire's hooks by module and name. Unpickling calls each hook class with
no arguments, and must get a hook that does nothing.
"""

import sys
from types import ModuleType

from thinwire.torch import _ddp
from thinwire.torch._hooks import NO_OP
from thinwire.torch.decentralized import _passes

_trainer = sys.modules["thinwire.torch._trainer"] = ModuleType("thinwire.torch._trainer")
vars(_trainer).update(_Guard=lambda: NO_OP)
vars(_passes).update(_Hook=lambda: NO_OP)
vars(_ddp).update(_Absent=lambda: NO_OP, _on_bucket=NO_OP)
