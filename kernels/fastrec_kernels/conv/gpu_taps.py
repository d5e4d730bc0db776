"""The convolution's Triton kernels. Tap t of a row reads column `FIRST + t * STEP` of its neighbours."""

import triton
import triton.language as tl

from fastrec_kernels.conv.gpu_dropout import drop
from fastrec_kernels.gpu.tiles import add_tile, load_tile, load_vector, own_columns, own_tile, places, store_tile
from fastrec_kernels.rows.gpu import find_runs, sum_runs


@triton.jit
def _neighbour(
    table_ptr: tl.tensor, rows: tl.tensor, valid: tl.tensor, column: tl.tensor, SPAN: tl.constexpr
) -> tl.tensor:
    """-1 for none. With no table, each row is its own."""
    if table_ptr is None:
        found = tl.where(valid, rows, -1)
    else:
        found = tl.load(table_ptr + rows.to(tl.int64) * SPAN + column, mask=valid, other=-1)
    return found


@triton.jit
def _bias_relu(z: tl.tensor, bias_ptr: tl.tensor, columns: tl.tensor, F: tl.constexpr) -> tl.tensor:
    z += load_vector(bias_ptr, columns, F)[None, :]
    return tl.where(z < 0.0, 0.0, z)


@triton.jit(do_not_specialize=["size", "threshold"], do_not_specialize_on_alignment=["seed_ptr"])
def gather_taps(
    x_ptr: tl.tensor,
    index_ptr: tl.tensor,
    table_ptr: tl.tensor,
    out_ptr: tl.tensor,
    size: tl.tensor,
    seed_ptr: tl.tensor,
    threshold: tl.tensor,
    scale: tl.tensor,
    E: tl.constexpr,
    E_PADDED: tl.constexpr,
    TAPS: tl.constexpr,
    SPAN: tl.constexpr,
    FIRST: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """out[n, t] = dropout(x)[tap t of n], cast, and padded to whole vectors."""
    rows, columns = own_tile(E_PADDED, ROWS, COLUMNS)
    valid = rows < size
    for tap in range(TAPS):
        source = _neighbour(table_ptr, rows, valid, FIRST + tap, SPAN)
        x = load_tile(x_ptr, places(index_ptr, source, source >= 0), source >= 0, columns, E).to(tl.float32)
        x = drop(x, source, columns, seed_ptr, threshold, scale)
        store_tile(out_ptr, rows.to(tl.int64) * TAPS + tap, valid, columns, E_PADDED, x)


@triton.jit(do_not_specialize=["size", "threshold"], do_not_specialize_on_alignment=["seed_ptr"])
def tap_matmul(
    x_ptr: tl.tensor,
    table_ptr: tl.tensor,
    weight_ptr: tl.tensor,
    bias_ptr: tl.tensor,
    out_ptr: tl.tensor,
    out_index_ptr: tl.tensor,
    size: tl.tensor,
    seed_ptr: tl.tensor,
    threshold: tl.tensor,
    scale: tl.tensor,
    K: tl.constexpr,
    F: tl.constexpr,
    TAPS: tl.constexpr,
    SPAN: tl.constexpr,
    FIRST: tl.constexpr,
    STEP: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    LAST: tl.constexpr,
    DEPTH: tl.constexpr,
    PRECISION: tl.constexpr,
    HELD: tl.constexpr,
) -> None:
    """out[n] = dropout(the sum over t of weight[t] @ x[tap t of n]); with a bias, also bias and ReLU before that."""
    rows, _ = own_tile(F, ROWS, COLUMNS)
    valid = rows < size
    steps: tl.constexpr = (K + DEPTH - 1) // DEPTH
    for narrow in tl.static_range(1 + (LAST < COLUMNS)):
        mine, columns = own_columns(F, COLUMNS, LAST if narrow else COLUMNS)
        if mine:
            sources = ()  # type: tuple
            if HELD:
                for each in tl.static_range(TAPS):
                    sources += (_neighbour(table_ptr, rows, valid, FIRST + each * STEP, SPAN),)
            z = tl.zeros([ROWS, columns.shape[0]], tl.float32)
            for step in range(TAPS * steps):  # one loop, so that the pipeline does not drain between taps
                tap, depth = step // steps, step % steps * DEPTH + tl.arange(0, DEPTH)
                if HELD:
                    source = sources[0]
                    for each in tl.static_range(1, TAPS):
                        source = tl.where(tap == each, sources[each], source)
                else:
                    source = _neighbour(table_ptr, rows, valid, FIRST + tap * STEP, SPAN)
                weight = tl.trans(load_tile(weight_ptr, tap * F + columns, columns < F, depth, K))
                z = tl.dot(load_tile(x_ptr, source, source >= 0, depth, K), weight, z, input_precision=PRECISION)
            if bias_ptr is not None:
                z = _bias_relu(z, bias_ptr, columns, F)
            z = drop(z, rows, columns, seed_ptr, threshold, scale)
            store_tile(out_ptr, places(out_index_ptr, rows, valid), valid, columns, F, z)


@triton.jit(do_not_specialize=["size", "threshold"], do_not_specialize_on_alignment=["seed_ptr"])
def tap_sum(
    words_ptr: tl.tensor,
    index_ptr: tl.tensor,
    table_ptr: tl.tensor,
    bias_ptr: tl.tensor,
    out_ptr: tl.tensor,
    size: tl.tensor,
    seed_ptr: tl.tensor,
    threshold: tl.tensor,
    scale: tl.tensor,
    F: tl.constexpr,
    TAPS: tl.constexpr,
    SPAN: tl.constexpr,
    FIRST: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """out[n] = dropout(relu(bias + the sum over t of words[the word at tap t of n, t]))"""
    rows, columns = own_tile(F, ROWS, COLUMNS)
    valid = rows < size
    z = tl.zeros([ROWS, COLUMNS], tl.float32)
    for tap in tl.static_range(TAPS):
        source = _neighbour(table_ptr, rows, valid, FIRST + tap, SPAN)
        z += load_tile(words_ptr, places(index_ptr, source, source >= 0) * TAPS + tap, source >= 0, columns, F)
    z = drop(_bias_relu(z, bias_ptr, columns, F), rows, columns, seed_ptr, threshold, scale)
    store_tile(out_ptr, rows, valid, columns, F, z)


@triton.jit(do_not_specialize=["size"])
def relu_backward(
    out_ptr: tl.tensor,
    index_ptr: tl.tensor,
    d_out_ptr: tl.tensor,
    d_z_ptr: tl.tensor,
    sums_ptr: tl.tensor,
    size: tl.tensor,
    scale: tl.tensor,
    F: tl.constexpr,
    F_PADDED: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """What dropout dropped is 0 too, so its mask need not be drawn again. Also this tile's share of d_bias."""
    rows, columns = own_tile(F_PADDED, ROWS, COLUMNS)
    valid = rows < size
    at = places(index_ptr, rows, valid)
    d_out = load_tile(d_out_ptr, at, valid, columns, F).to(tl.float32)
    d_z = tl.where(load_tile(out_ptr, at, valid, columns, F).to(tl.float32) > 0.0, d_out * scale, 0.0)
    store_tile(d_z_ptr, rows, valid, columns, F_PADDED, d_z)
    share = tl.program_id(0) // ((F_PADDED + COLUMNS - 1) // COLUMNS)
    tl.store(sums_ptr + share.to(tl.int64) * F + columns, tl.sum(d_z, 0), mask=columns < F)


@triton.jit(do_not_specialize=["size"])
def tap_sum_backward(
    d_z_ptr: tl.tensor,
    table_ptr: tl.tensor,
    keys_ptr: tl.tensor,
    order_ptr: tl.tensor,
    d_words_ptr: tl.tensor,
    used_ptr: tl.tensor,
    size: tl.tensor,
    F: tl.constexpr,
    TAPS: tl.constexpr,
    SPAN: tl.constexpr,
    FIRST: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    PRECISION: tl.constexpr,
) -> None:
    """d_words[w, t] = the sum of d_z over the rows whose tap t is word w; and used[w] = w if there are any."""
    at, columns = own_tile(F, ROWS, COLUMNS)
    valid = at < size
    rows = tl.load(order_ptr + at, mask=valid, other=0)
    words, leads = find_runs(keys_ptr, at, valid)
    for tap in range(TAPS):
        reader = _neighbour(table_ptr, rows, valid, FIRST - tap, SPAN)
        sums = sum_runs(words, load_tile(d_z_ptr, reader, reader >= 0, columns, F), PRECISION)
        add_tile(d_words_ptr, words.to(tl.int64) * TAPS + tap, leads, columns, F, sums)
    if tl.min(columns) == 0:
        tl.store(used_ptr + words, words, mask=_neighbour(table_ptr, rows, valid, SPAN // 2, SPAN) >= 0)
