# mypy: ignore-errors
"""The second and the third pass. No program uses atomics, so the order of every sum is fixed.

PARAM and GRAD are codes of dtypes. ALIGNED promises that every row of every array starts at a multiple of 4 elements
from an address that is a multiple of 16.
"""

import triton
import triton.language as tl

from torchlopt.learned.kernels.cuda.memory import read, write_rounded
from torchlopt.learned.rules.elementwise import passes
from torchlopt.learned.rules.elementwise.cuda.features import (
    MOMENTA,
    VELO,
    clip,
    find_averages,
    find_sides,
    input_number,
    inputs,
    moderate,
    read_sides,
    side_by_side,
    with_roots,
)
from torchlopt.learned.rules.elementwise.cuda.network import (
    ELEMENTS,
    NARROW,
    begin_narrow,
    begin_wide,
    run_narrow,
    run_wide,
)
from torchlopt.learned.rules.elementwise.cuda.tiles import (
    FIRST_TILE,
    FLAT,
    JOB_COLUMNS,
    PARTICLE,
    STEP_ROW,
    TENSOR,
    THREADS,
    TILE_COUNT,
    elements,
    find_block,
    find_task,
    find_tile,
)

MOMENTS = tl.constexpr(passes.MOMENTS)


@triton.jit
def accumulate(
    addresses, jobs, tasks, means, taken, grad_clip, rms_eps, decays, partials,
    PARAM: tl.constexpr, GRAD: tl.constexpr, ALIGNED: tl.constexpr, FORM: tl.constexpr,
    KIND: tl.constexpr, OWN: tl.constexpr, COUNT: tl.constexpr, SUMMARISES: tl.constexpr,
):  # fmt: skip
    """Step the accumulators, and leave the tile's row of moments in `partials`."""
    if tl.load(taken) == 0:
        return
    job, _, part = find_task(jobs, tasks)
    slab, start, end, step, tile = find_tile(job, part, ALIGNED)
    param, grad = elements(addresses, job, 0, PARAM, ALIGNED), elements(addresses, job, 1, GRAD, ALIGNED)
    averages, rates = find_averages(job, KIND, FORM, ALIGNED), ()
    for k in tl.static_range(len(averages)):
        rates = rates + (tl.load(decays + 7 * tl.load(job + PARTICLE) + k),)
    if FORM != FLAT:
        sides = find_sides(job, means, slab, tile, FORM, ALIGNED)
    if SUMMARISES:
        # Sums are taken about the tile's first element, since a variance would drown in the rounding of a large mean.
        first_at, first_mask, _, _ = find_block(tile, start, end, FORM)
        first, origins = tl.min(tl.where(first_mask, first_at, 2**31 - 1)), ()
        for k in tl.static_range(4):
            origins = origins + (tl.load(averages[k] + first),)
        tl.debug_barrier()
    zeros, sums = tl.full((THREADS, 1), 0.0, tl.float32), ()
    for _ in tl.static_range(COUNT + (9 if SUMMARISES else 1)):
        sums = sums + (zeros,)
    while start < end:
        at, mask, number, has_row = find_block(tile, start, end, FORM)
        g, before = read(grad + at, mask, GRAD), ()
        p = moderate(read(param + at, mask, PARAM))
        for k in tl.static_range(len(averages)):
            before = before + (tl.load(averages[k] + at, mask, other=0.0),)
        if FORM != FLAT:
            of_sides = read_sides(sides, number, has_row)
        if KIND == VELO:
            g = clip(g, grad_clip)
        values = (g, p)
        for k in tl.static_range(len(averages)):
            newest = g if KIND == MOMENTA or k < 3 else (g * g if k == 3 else g * g + 1e-30)
            values = values + (rates[k] * before[k] + (1 - rates[k]) * newest,)
            tl.store(averages[k] + at, values[2 + k], mask)
        if FORM != FLAT:
            values = values + of_sides
        found, terms, weight = inputs(values, rms_eps, KIND, FORM), (), mask.to(tl.float32)
        for i in tl.static_range(COUNT):
            # At a masked element, only r and the sides' inputs are not 0.
            terms = terms + (found[i] * weight * found[i] if i == 9 or i >= OWN else found[i] * found[i],)
        terms = terms + (weight,)
        if SUMMARISES:
            for k in tl.static_range(4):
                terms = terms + (before[k] - origins[k] * weight,)
            for k in tl.static_range(4):
                terms = terms + (terms[COUNT + 1 + k] * terms[COUNT + 1 + k],)
        added = ()
        for i in tl.static_range(len(sums)):
            added = added + (sums[i] + tl.sum(terms[i], 1)[:, None],)
        sums = added
        start += step
    out, places, squares = partials + (tl.load(job + FIRST_TILE) + part) * MOMENTS, tl.arange(0, 32), ()
    for i in tl.static_range(COUNT + 1):
        squares = squares + (sums[i],)
    numbers = tl.where(places == COUNT, ELEMENTS, input_number(job, places, OWN))
    tl.store(out + numbers, tl.sum(side_by_side(squares, 5), 0).to(tl.float64), places <= COUNT)
    if SUMMARISES:
        count = tl.sum(sums[COUNT]).to(tl.float64)
        for k in tl.static_range(4):
            origin, total = origins[k].to(tl.float64), tl.sum(sums[COUNT + 1 + k]).to(tl.float64)
            tl.store(out + ELEMENTS + 1 + k, total + count * origin)
            tl.store(out + ELEMENTS + 5 + k, tl.sum(sums[COUNT + 5 + k]) + origin * (2 * total + count * origin))


@triton.jit
def join_tiles(jobs, partials, moments):
    number = tl.program_id(0).to(tl.int64)
    first, count = tl.load(jobs + number * JOB_COLUMNS + FIRST_TILE), tl.load(jobs + number * JOB_COLUMNS + TILE_COUNT)
    columns = tl.arange(0, 64)
    total, start = tl.full((32, 64), 0.0, tl.float64), 0
    while start < count:
        rows = (start + tl.arange(0, 32))[:, None]
        is_real = (rows < count) & (columns < MOMENTS)[None, :]
        total += tl.load(partials + (first + rows) * MOMENTS + columns[None, :], is_real, other=0.0)
        start += 32
    tl.store(moments + number * MOMENTS + columns, tl.sum(total, 0), columns < MOMENTS)


@triton.jit(
    do_not_specialize=["networks_per_particle", "networks_per_tensor", "gains_per_particle", "gains_per_tensor"]
)
def apply(
    addresses, jobs, tasks, means, taken, grad_clip, rms_eps, moments, norm_eps, exp_mult, step_sizes, counts,
    networks, networks_per_particle, networks_per_tensor, gains, gains_per_particle, gains_per_tensor,
    PARAM: tl.constexpr, GRAD: tl.constexpr, ALIGNED: tl.constexpr, FORM: tl.constexpr,
    KIND: tl.constexpr, OWN: tl.constexpr, COUNT: tl.constexpr,
    HIDDEN: tl.constexpr, UNITS: tl.constexpr, LAYERS: tl.constexpr, KEEPS_PARAMS: tl.constexpr,
):  # fmt: skip
    """Compute the inputs again, run the network, and write the parameter."""
    job, job_number, part = find_task(jobs, tasks)
    sizes = step_sizes + 2 * tl.load(job + STEP_ROW)
    lr, weight_decay = tl.load(sizes).to(tl.float32), tl.load(sizes + 1).to(tl.float32)
    if (tl.load(taken) == 0) | (lr == 0):
        return
    slab, start, end, step, tile = find_tile(job, part, ALIGNED)
    param, grad = elements(addresses, job, 0, PARAM, ALIGNED), elements(addresses, job, 1, GRAD, ALIGNED)
    averages, own_moments = find_averages(job, KIND, FORM, ALIGNED), moments + job_number * MOMENTS
    particle, tensor = tl.load(job + PARTICLE), tl.load(job + TENSOR)
    weights = networks + particle * networks_per_particle + tensor * networks_per_tensor
    gain, count = tl.load(gains + particle * gains_per_particle + tensor * gains_per_tensor), tl.load(counts + particle)
    of_columns = ()
    if FORM != FLAT:
        sides = find_sides(job, means, slab, tile, FORM, ALIGNED)
        of_columns = with_roots(sides[0])
    if HIDDEN <= NARROW:
        begun = begin_narrow(job, weights, own_moments, norm_eps, of_columns, tile[3], OWN, COUNT, HIDDEN)
    else:
        begun = begin_wide(job, own_moments, norm_eps, OWN, COUNT)
    while start < end:
        at, mask, number, has_row = find_block(tile, start, end, FORM)
        g, p = read(grad + at, mask, GRAD), read(param + at, mask, PARAM)
        values = (clip(g, grad_clip) if KIND == VELO else g, moderate(p))
        for k in tl.static_range(len(averages)):
            values = values + (tl.load(averages[k] + at, mask, other=0.0),)
        if FORM != FLAT:
            values = values + read_sides(sides, number, has_row)
        if HIDDEN <= NARROW:
            d, a = run_narrow(inputs(values, rms_eps, KIND, FORM), begun, weights, OWN, LAYERS, FORM)
        else:
            d, a = run_wide(values, rms_eps, begun, weights, KIND, HIDDEN, UNITS, LAYERS, FORM)
        update = -gain * d * tl.exp(exp_mult * a)
        if KEEPS_PARAMS:
            tl.store(grad + at, update, mask)
        else:
            write_rounded(param + at, p + lr * (update - weight_decay * values[1]), mask, at, count, PARAM)
        start += step
