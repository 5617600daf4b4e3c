"""The metrics, under nvprof's names: what each means, and its formula on each kind of device.

The formulas for CUDA follow the table in NVIDIA's guide from nvprof to Nsight Compute.
"""

import re
from dataclasses import dataclass

COUNTER = re.compile(r"[a-z][\w.]*")


@dataclass(frozen=True)
class Metric:
    """A formula is arithmetic over counters. Without one, `nearest` names what comes closest."""

    name: str
    description: str
    unit: str
    cpu: str | None
    cuda: str | None
    nearest: str | None = None


def counters_in(formula: str) -> list[str]:
    return COUNTER.findall(formula)


def _global(*kinds: str, ending: str = "") -> str:
    return " + ".join(f"l1tex__t_sectors_pipe_lsu_mem_global_op_{x}{ending}.sum" for x in kinds)


def _l2(kind: str, ending: str = "") -> str:
    return " + ".join(f"lts__t_sectors_op_{x}.sum{ending}" for x in (kind, "atom", "red"))


def _flops(letter: str) -> str:
    add, mul, fma = (
        f"smsp__sass_thread_inst_executed_op_{letter}{x}_pred_on.sum" for x in ("add", "mul", "fma")
    )
    return f"{add} + {mul} + 2 * {fma}"


_ACCESSES = ("ld", "st", "red", "atom")

# fmt: off
_ROWS = (
    Metric("ipc", "Instructions per cycle", "",
           "instructions / cycles", "smsp__inst_executed.avg.per_cycle_active"),
    Metric("inst_executed", "Instructions executed", "",
           "instructions", "smsp__inst_executed.sum"),
    Metric("gld_transactions", "Loads from memory", "", "loads", _global("ld")),
    Metric("gst_transactions", "Stores to memory", "", "stores", _global("st")),
    Metric("global_hit_rate", "L1 hit rate of loads and stores", "%",
           "100 * (1 - (l2_reads + l2_writes) / (loads + stores))",
           f"100 * ({_global(*_ACCESSES, ending='_lookup_hit')}) / ({_global(*_ACCESSES)})"),
    Metric("l1_cache_global_hit_rate", "L1 hit rate of loads", "%",
           "100 * (1 - l2_reads / loads)", None, "global_hit_rate"),
    Metric("l1_cache_local_hit_rate", "L1 hit rate of a thread's local memory", "%",
           None, None, "global_hit_rate"),
    Metric("nc_cache_global_hit_rate", "Hit rate of the non-coherent cache", "%",
           None, None, "global_hit_rate"),
    Metric("l2_l1_read_hit_rate", "L2 hit rate of reads from L1", "%",
           "100 * l2_read_hits / l2_reads", None, "l2_tex_read_hit_rate"),
    Metric("l2_l1_write_hit_rate", "L2 hit rate of writes from L1", "%",
           "100 * l2_write_hits / l2_writes", None, "l2_tex_write_hit_rate"),
    Metric("l2_l1_read_transactions", "L2 reads from L1", "",
           "l2_reads", None, "l2_tex_read_transactions"),
    Metric("l2_l1_write_transactions", "L2 writes from L1", "",
           "l2_writes", None, "l2_tex_write_transactions"),
    # NVIDIA maps this count to two shares of a peak, which would be no count at all.
    Metric("tex_cache_transactions", "Reads of the texture cache", "",
           None, None, "gld_transactions"),
    Metric("tex_cache_hit_rate", "Hit rate of the texture cache", "%",
           None, "l1tex__t_sector_hit_rate.pct", "global_hit_rate"),
    Metric("l2_tex_read_hit_rate", "L2 hit rate of reads from the texture cache", "%",
           None, "lts__t_sector_op_read_hit_rate.pct", "l2_l1_read_hit_rate"),
    Metric("l2_tex_write_hit_rate", "L2 hit rate of writes from the texture cache", "%",
           None, "lts__t_sector_op_write_hit_rate.pct", "l2_l1_write_hit_rate"),
    Metric("l2_tex_read_transactions", "L2 reads from the texture cache", "",
           None, "lts__t_sectors_srcunit_tex_op_read.sum", "l2_l1_read_transactions"),
    Metric("l2_tex_write_transactions", "L2 writes from the texture cache", "",
           None, "lts__t_sectors_srcunit_tex_op_write.sum", "l2_l1_write_transactions"),
    Metric("l2_read_transactions", "L2 reads", "", "l2_reads", _l2("read")),
    Metric("l2_write_transactions", "L2 writes", "", "l2_writes", _l2("write")),
    Metric("l2_read_throughput", "L2 read throughput", "B/s",
           "64 * l2_reads / seconds", f"32 * ({_l2('read', '.per_second')})"),
    Metric("l2_write_throughput", "L2 write throughput", "B/s",
           "64 * l2_writes / seconds", f"32 * ({_l2('write', '.per_second')})"),
    Metric("achieved_occupancy", "Active warps, as a share of the most", "",
           None, "sm__warps_active.avg.pct_of_peak_sustained_active / 100", "sm_efficiency"),
    Metric("sm_efficiency", "Share of the time that cores are at work", "%",
           "100 * busy_seconds / thread_seconds",
           "smsp__cycles_active.avg.pct_of_peak_sustained_elapsed"),
    Metric("flop_count_sp", "Single-precision operations", "", "float32_operations", _flops("f")),
    Metric("flop_count_dp", "Double-precision operations", "", "float64_operations", _flops("d")),
    Metric("cpu_time", "Processor time of all threads", "s",
           "nanoseconds / 1000000000", None, "sm_efficiency"),
    Metric("page_faults", "Page faults", "", "page_faults", None, "gld_transactions"),
)
# fmt: on

METRICS = {metric.name: metric for metric in _ROWS}
