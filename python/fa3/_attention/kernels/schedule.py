"""The few numbers from which tile_order.cuh and tile_queue.cuh in hopper/schedule/ derive every worker's tiles."""

import ctypes


class Schedule(ctypes.Structure):
    _fields_ = tuple(
        (name, ctypes.c_uint32)
        for name in (
            "workers",
            "tiles",
            "row_tiles",  # of one head
            "twin_heads",  # 1 if a section is two heads
            "section_tiles",
            "section_pairs",
            "dealt_pairs",  # those of the whole waves
            "first_section",  # that has tiles left after them
            "dealt_ranks",  # that it lacks at either end
            "whole_sections",  # after it
            "middle_begin",  # where its ranks begin and end among the tiles that are left
            "middle_end",
        )
    )


def choose_cluster_size(row_tiles: int, causal: bool, key_bytes: int) -> int:
    """Two blocks that share their loads of K and V draw less power, which is what limits long sequences. Rows that
    fill no whole lines of L2 are dearer to load, and those that fill no whole sectors far dearer.

    The two also both run as long as the longer of them, and an odd tile count leaves one idle.
    """
    if key_bytes % 32:
        return 2 if row_tiles % 2 == 0 or row_tiles > 5 else 1
    long_enough = row_tiles >= (64 if causal else 6 if key_bytes > 128 and key_bytes % 128 else 32)
    return 2 if long_enough and (row_tiles % 2 == 0 or row_tiles > 256) else 1


def section_keys(bytes_per_key: int, windowed: bool) -> int:
    """How many keys, over all heads, the tile queue works on at a time: those that L2 holds beside the rest."""
    return (5 if windowed else 16) * 2**20 // bytes_per_key


def make_schedule(heads: int, row_tiles: int, workers: int) -> Schedule:
    """`heads` counts over the whole batch."""
    twin_heads = int(row_tiles % 2 == 1 and heads % 2 == 0)
    sections, section_tiles = heads >> twin_heads, row_tiles << twin_heads
    section_pairs = (section_tiles + 1) // 2
    dealt_pairs = sections * section_pairs // workers * workers
    schedule = Schedule(workers, heads * row_tiles, row_tiles, twin_heads, section_tiles, section_pairs, dealt_pairs)
    first, dealt_ranks = divmod(dealt_pairs, section_pairs)
    if first < sections:
        whole = sections - first - 1
        schedule.first_section, schedule.dealt_ranks, schedule.whole_sections = first, dealt_ranks, whole
        schedule.middle_begin = dealt_ranks * whole
        schedule.middle_end = schedule.middle_begin + (section_tiles - 2 * dealt_ranks) * (whole + 1)
    return schedule
