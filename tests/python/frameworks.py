"""Helpers for the tests of trainers, in which each rank acts as a host with a disk of its own."""

import contextlib
import hashlib
import io
import os

import torch
import torch.distributed as dist


def act_as_host(rank, folder, shared=False):
    """Joins the job as a host's only rank, and changes to the host's folder."""
    os.environ.update(LOCAL_RANK="0", LOCAL_WORLD_SIZE="1", GROUP_RANK=str(rank))
    torch.set_num_threads(1)
    if not dist.is_initialized():
        dist.init_process_group("gloo")
    (disk := folder / ("shared" if shared else f"host{rank}")).mkdir(parents=True, exist_ok=True)
    os.chdir(disk)
    return disk


def weights(model):
    """Returns copies of the parameters and buffers, with any shards gathered."""
    return {
        name: (x.full_tensor() if hasattr(x, "full_tensor") else x).detach().clone()
        for name, x in model.state_dict().items()
    }


def digest(model):
    data = (x.flatten().view(torch.uint8).numpy().tobytes() for x in weights(model).values())
    return hashlib.sha256(b"".join(data)).hexdigest()


def assert_same_on_all_ranks(value):
    dist.all_gather_object(values := [None] * dist.get_world_size(), value)
    assert all(other == value for other in values)


def values_broadcast_by_pytorch(function):
    """Calls ``function``, and returns how many values PyTorch's own group has broadcast."""
    with torch.profiler.profile(record_shapes=True) as profile:
        function()
    sizes = [event.input_shapes for event in profile.events() if event.name == "gloo:broadcast"]
    return sum(torch.Size(shapes[0]).numel() for shapes in sizes)


def pytorch_collectives(function):
    """Calls ``function``, and returns how many collectives PyTorch's own group has run."""
    with torch.profiler.profile() as profile:
        function()
    return sum(event.name.startswith("gloo:") for event in profile.events())


@contextlib.contextmanager
def printed_lines():
    """Yields a list, which afterwards has the lines that Thinwire printed."""
    lines = []
    with contextlib.redirect_stderr(io.StringIO()) as text:
        yield lines
    lines += [line for line in text.getvalue().splitlines() if line.startswith("thinwire: ")]


def files_in(folder):
    return sorted(str(path.relative_to(folder)) for path in folder.rglob("*") if path.is_file())
