"""The rule by which ``auto`` fits local steps to a link. docs/performance.md has its evidence.

Loss grows with the time that progress stays unsent. So the rule takes the shortest interval that
the processor can afford, and sends as much as the link carries in that time: dense updates if they
fit, and otherwise low-rank ones.
"""

import math
import timeit
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch

from thinwire._core import Codec, CostModel, Load
from thinwire.torch._local import updates
from thinwire.torch._local.exact_products import MAX_RANK

INTERVAL_KEY, FRAGMENTS_KEY = "#local_steps", "#fragments"

_INTERVALS = [4, 6, 9, *sorted(factor << shift for factor in (3, 4) for shift in range(2, 12))]
_MAX_FRAGMENTS = 4
_MIN_STRIDE = 3
"""With rounds of fewer steps, the ranks would often wait for whichever has been slow."""
_LINK_SHARE = 0.85
"""A round takes at most this part of its time, and leaves a step for ranks that are late."""
_WORK_SHARE = 0.04
"""The part of the time for passes over the parameters, and again for the low-rank products."""
_WANTED_RANK_SHARE, _MAX_PRODUCT_SHARE = 0.125, 0.12
"""For a rank of this part of the model's width, the products may take this part of the time."""
_MAX_INTERVAL_FOR_WORK = 12
"""Beyond this interval the loss matters more than the work."""
_PASSES = 16
"""The work on a parameter besides coding and products, in additions of tensors of its size."""
_PRODUCTS = 3.5
"""A round's three products and its new basis, in multiply-adds for each value and direction."""
_SLICE_SECONDS = 5e-4
"""The interpreter's time for one matrix in a round."""
_SMALL_SHARE = 0.25
"""The part of a round's bytes that vectors and buffers may take."""
_MIN_RANK = 8
_DENSE_PATIENCE = 2
"""Dense updates are worth an interval that is this many times as long."""
_ROUND_BYTES, _MESSAGE_BYTES = 800, 100
"""What a round, and each tensor in it, costs in headers for each peer."""
_SMALL_CODECS = {"none": 1 / 16, "bf16": 1 / 16, "int8": 1 / 8, "int4:rounding=stochastic": 1}
"""The codecs for small tensors, mildest first, and the part of the bytes that each may take."""
_MAX_ERROR = Codec("auto").error_budget or 0


@dataclass(frozen=True)
class Plan:
    """Each parameter is sent once in ``local_steps`` steps, in one of ``fragments`` rounds."""

    local_steps: int
    fragments: int
    codecs: Mapping[str, Codec]
    """The codec for each parameter's updates, by name."""

    @property
    def stride(self) -> int:
        """The steps between two rounds, for which each round runs in the background."""
        return self.local_steps // self.fragments

    def describe(self) -> dict[str, str]:
        schedule = {INTERVAL_KEY: str(self.local_steps), FRAGMENTS_KEY: str(self.fragments)}
        return schedule | {name: codec.name for name, codec in self.codecs.items()}

    @staticmethod
    def parse(entries: Mapping[str, Codec | str]) -> "Plan":
        """The inverse of ``describe``."""
        codecs = {name: str(value) for name, value in entries.items()}
        steps, fragments = int(codecs.pop(INTERVAL_KEY)), int(codecs.pop(FRAGMENTS_KEY, 1))
        if fragments < 1 or steps < fragments or steps % fragments:
            raise ValueError(f"{steps} local steps cannot be divided among {fragments} fragments")
        return Plan(steps, fragments, {name: Codec(codec) for name, codec in codecs.items()})


class Demand(NamedTuple):
    """A parameter that has to be sent."""

    name: str
    matrices: Sequence[tuple[int, int]]
    """The shapes of its slices."""
    requested: Codec
    is_small: bool
    """Whether it is exact only by default, and may be rounded to 4 bits if that matters."""


class Conditions(NamedTuple):
    """The measurements behind a plan. They are equal on all ranks."""

    link: CostModel
    step_seconds: float
    pass_seconds: float
    """For each value, the time to add one tensor to another."""
    product_seconds: float
    """The time of one multiply-add in a product of matrices."""


def time_arithmetic(device: torch.device) -> tuple[float, float]:
    """The last two fields of ``Conditions``."""
    matrix, other = torch.ones(2, 2048, 1024, dtype=torch.float32, device=device)
    basis, count = other[:64], int(matrix.numel())

    def best_time(work: Callable[[], torch.Tensor]) -> float:
        # Reading a value waits for the device.
        return min(timeit.repeat(lambda: work()[0, 0].item(), number=1, repeat=6)) / count

    return best_time(lambda: matrix.add_(other)), best_time(lambda: basis @ matrix.T) / len(basis)


def differ(a: float, b: float, factor: float) -> bool:
    """Whether one of two measurements is at least ``factor`` times the other."""
    return not 1 / factor < a / b < factor


class Traffic:
    """Counts the bytes that a host sends, among ``ranks`` ranks on ``hosts`` hosts."""

    def __init__(self, ranks: int, hosts: int) -> None:
        self.ranks, self._model = ranks, CostModel(ranks, hosts)
        self.per_round = _ROUND_BYTES * (ranks - 1)

    def error(self, codec: Codec) -> float:
        return self._model.error(codec)

    def of_values(self, count: int, codec: Codec) -> float:
        return self._model.bytes_sent(Load(count, "float32", codec))

    def of_slice(self, matrix: tuple[int, int], codec: Codec, dim: int | None = None) -> float:
        """One round's bytes. A low-rank factor is along ``dim``, or by default of mean length."""
        count, headers = math.prod(matrix), _MESSAGE_BYTES * (self.ranks - 1)
        if fraction := updates.sparse_fraction(codec):
            return (self.ranks - 1) * updates.sparse_format(matrix, fraction).size + headers
        if rank := updates.rank_of(codec):
            if rank < min(matrix):
                count = rank * (sum(matrix) // 2 if dim is None else matrix[dim])
            codec = updates.factor_codec(codec)
        return self.of_values(count, codec) + headers * (matrix[0] > 1)

    def of_demands(self, demands: Sequence[Demand], codecs: Mapping[str, Codec]) -> float:
        return sum(self.of_slice(it, codecs[d.name]) for d in demands for it in d.matrices)


def fragments_for(local_steps: int, min_stride: int = 2) -> int:
    """More fragments shorten each round, and so the delay of its result."""
    counts = range(_MAX_FRAGMENTS, 1, -1)
    return next((n for n in counts if local_steps % n == 0 and local_steps // n >= min_stride), 1)


class Chooser:
    """Chooses the plans for one model. ``buffer_values`` are sent exactly in every interval."""

    def __init__(self, demands: Sequence[Demand], buffer_values: int, traffic: Traffic) -> None:
        self.demands, self.traffic = demands, traffic
        self._auto = [d for d in demands if d.requested.error_budget is not None]
        self._small = [d for d in demands if d.is_small and self._auto]
        self._requested = {d.name: d.requested for d in demands}
        self._buffer_bytes = traffic.of_values(buffer_values, Codec("none"))
        self.value_count = sum(math.prod(it) for d in demands for it in d.matrices)
        self._overhead = _SLICE_SECONDS * sum(it[0] > 1 for d in demands for it in d.matrices)
        allowed = min((d.requested.error_budget or 0 for d in self._auto), default=0)
        self._dense = [c for c in CostModel.candidates() if traffic.error(c) <= allowed]
        self._allows_low_rank = allowed >= _MAX_ERROR

    def fixed_plan(self, local_steps: int | None) -> Plan | None:
        """The plan, if the user has left nothing to choose."""
        if local_steps is None or self._auto:
            return None
        return Plan(local_steps, fragments_for(local_steps), self._requested)

    def bytes_of(self, plan: Plan) -> float:
        """What a host sends in one interval."""
        tensors = self.traffic.of_demands(self.demands, plan.codecs)
        return tensors + self._buffer_bytes + plan.fragments * self.traffic.per_round

    def choose(self, conditions: Conditions, local_steps: int | None = None) -> Plan:
        """The plan with the shortest interval that is good enough, or the best for a given one."""
        for interval in _INTERVALS if local_steps is None else [local_steps]:
            plan, is_good = self._best_for(interval, conditions)
            if is_good:
                break
        if local_steps is None and any(map(updates.rank_of, plan.codecs.values())):
            # Where the processor limits the rank, dense updates make more of the link.
            longer = (it for it in _INTERVALS if interval < it <= _DENSE_PATIENCE * interval)
            for other, is_good in (self._best_for(it, conditions) for it in longer):
                if is_good and not any(map(updates.rank_of, other.codecs.values())):
                    return other
        return plan

    def _best_for(self, interval: int, conditions: Conditions) -> tuple[Plan, bool]:
        link, step = conditions.link, conditions.step_seconds
        min_stride = max(_MIN_STRIDE, math.ceil(3 * link.latency / step))
        fragments = fragments_for(interval, min_stride)
        busy_steps = min(_LINK_SHARE * interval, interval - fragments)
        seconds = busy_steps * step - fragments * link.latency
        budget = seconds * link.bytes_per_second - fragments * self.traffic.per_round
        codecs, small_bytes = self._with_small_codec(budget)

        def plan_with(chosen: Mapping[str, Codec]) -> Plan:
            return Plan(interval, fragments, {**codecs, **chosen})

        def spare_bytes(plan: Plan) -> float:
            return seconds * link.bytes_per_second - self.bytes_of(plan)

        def affords(other_work: float = 0) -> bool:
            passes = _PASSES * conditions.pass_seconds * self.value_count
            work = passes + self._overhead + other_work
            is_cheap = work <= _WORK_SHARE * interval * step or interval >= _MAX_INTERVAL_FOR_WORK
            return is_cheap and interval >= min_stride

        for codec in self._dense:
            plan = plan_with({d.name: codec for d in self._auto})
            if spare_bytes(plan) >= 0:
                coding = link.coding.get(codec.name, 0) * self.value_count
                sending = link.work_per_byte * self.bytes_of(plan)
                # A single fragment in flight would take two more copies of the model.
                return plan, fragments > 1 and affords(coding + sending)
        if not self._allows_low_rank:
            return plan, False

        low, high = 1, self._affordable_rank(interval * step, conditions.product_seconds)
        while low < high:
            middle = (low + high + 1) // 2
            fits = spare_bytes(plan_with(self._low_rank_codecs(middle))) >= 0
            low, high = (middle, high) if fits else (low, middle - 1)
        is_rich = low >= _MIN_RANK and small_bytes <= _SMALL_SHARE * budget
        plan = plan_with(self._low_rank_codecs(low, ",factors=int8"))
        if spare_bytes(plan) < 0:
            plan = plan_with(self._low_rank_codecs(low))
        return plan, is_rich and affords()

    def _affordable_rank(self, interval_seconds: float, product_seconds: float) -> int:
        rank_in_all_the_time = interval_seconds / (_PRODUCTS * self.value_count * product_seconds)
        width = max(min(demand.matrices[0]) for demand in self._auto)
        wanted = max(_WORK_SHARE * rank_in_all_the_time, _WANTED_RANK_SHARE * width)
        rank = min(wanted, _MAX_PRODUCT_SHARE * rank_in_all_the_time, MAX_RANK)
        return max(int(rank), _MIN_RANK)

    def _with_small_codec(self, budget: float) -> tuple[dict[str, Codec], float]:
        """The requested codecs, with the mildest for small tensors that is worth its bytes."""
        for name, share in _SMALL_CODECS.items():
            codecs = self._requested | {d.name: Codec(name) for d in self._small}
            nbytes = self.traffic.of_demands(self._small, codecs)
            if nbytes <= share * budget or not self._allows_low_rank:
                break
        return codecs, nbytes + self._buffer_bytes

    def _low_rank_codecs(self, rank: int, options: str = "") -> dict[str, Codec]:
        """Gives the largest matrix this rank, and the others less, by the root of their sides."""

        def side(demand: Demand) -> float:
            return math.prod(demand.matrices[0]) / sum(demand.matrices[0])

        largest = max(map(side, self._auto))
        ranks = {d.name: max(round(rank * math.sqrt(side(d) / largest)), 1) for d in self._auto}
        return {name: Codec(f"lowrank:rank={rank}{options}") for name, rank in ranks.items()}
