"""``compress(model)`` for a model that Accelerate's ``prepare`` has returned."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from accelerate import Accelerator
from torch import nn

from thinwire.torch import _attach, _compat
from thinwire.torch._frameworks import common
from thinwire.torch._frameworks.checkpoints import Checkpoints
from thinwire.torch._handle import Compression


def attach(model: nn.Module, handle: Compression) -> bool:
    inner = _compat.uncompiled(model)
    # An accelerator lists a model as it was before or after wrapping, depending on the wrapper.
    forms = model, inner, getattr(inner, "module", None)
    for accelerator in common.live_instances(Accelerator):
        if any(held is form for held in vars(accelerator).get("_models", ()) for form in forms):
            break
    else:
        return False
    if accelerator.num_processes > 1 and not _attach.is_distributed(inner):
        return False
    if common.begin_training(handle, model, accelerator.scaler, accelerator.num_processes):
        _take_part(accelerator, handle)
    return True


def _take_part(accelerator: Accelerator, handle: Compression) -> None:
    key, checkpoints = common.unique_key(accelerator), Checkpoints(handle)

    def save(models: object, weights: object, folder: str) -> None:
        # Every host gets the shared state, since save_on_each_node may be on.
        writes = accelerator.is_local_main_process
        checkpoints.save(str(Path(folder, key)), writes_shared_state=writes)

    def load(models: object, folder: str) -> None:
        checkpoints.load(str(Path(folder, key)))

    def log(log: Callable[..., Any], values: dict[str, Any], *rest: Any, **options: Any) -> Any:
        return log(values | common.metrics(handle, key), *rest, **options)

    accelerator.register_save_state_pre_hook(save)
    accelerator.register_load_state_pre_hook(load)
    common.wrap_method(accelerator, "log", log)
    common.wrap_method(accelerator, "backward", partial(common.observe_loss, handle))
    handle._summarize_when_done()
