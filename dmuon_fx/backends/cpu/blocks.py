"""The kernels of the orthogonalization, in float32.

A matrix is padded with zeros and stored in panels of `side` columns, each row by row. So a `side × side` block is
contiguous, and so is a column of blocks: no product has to repack its operands, or has an edge.

A kernel's work items are the rows of a float64 table of tasks, whose offsets count bytes from the start of an arena.
"""

from collections.abc import Iterator

from .code import FLOAT32, FLOAT64, INT64, Code, Value, Variable, size_of
from .jit import PARALLEL_FOR
from .passes import sum_of_squares

TASK_LENGTH = 12
TILE = 16


def _tasks(code: Code) -> Iterator[tuple[Value, Value]]:
    """The address of each task, and the arena's."""
    table, arena = code.record(code.arguments, 2)
    for i in code.range(code.begin, code.end):
        yield table + i * (8 * TASK_LENGTH), arena


def _whole_numbers(code: Code, address: Value, length: int) -> list[Value]:
    return [x.to(INT64) for x in code.record(address, length, FLOAT64)]


def product(code: Code, side: int, registers: int, transposed: bool, precise: bool) -> None:
    """One block of `scale·AB + Σ weight·addend + shift·I`, from a row of blocks of `A` and a column of `B`.

    A task is `a, a_step, b, blocks, out, mirror, scale, shift`, then two of `addend, weight`. A negative `mirror`
    or a zero weight is left out. `registers` is the number of sums that those can hold.
    """
    wide, height, line = FLOAT64 if precise else FLOAT32, min(side, registers // side), 4 * side
    sums, sums_line = code.scratch(side * side * size_of(wide)), side * size_of(wide)
    # Rounding adds up along a float32 sum, so only this many blocks are summed before they join the total.
    run = 2 if precise else 4
    row_step, term_step = (4, line) if transposed else (line, 4)
    for task, arena in _tasks(code):
        a, a_step, b, blocks, out, mirror = _whole_numbers(code, task, 6)
        scale, shift, *addends = code.record(task + 48, 6, FLOAT64)
        for i in code.range(0, side):
            code.store(sums + i * sums_line, code.value(0, wide, side))
        for first in code.range(0, blocks, run):
            for top in code.range(0, side, height):
                rows = [Variable(code.value(0, FLOAT32, side)) for _ in range(height)]
                for block in code.range(first, code.call("smin", first + run, blocks)):
                    left, right = arena + a + block * a_step + top * row_step, arena + b + block * (side * line)
                    for k in code.range(0, side):
                        factors, terms = left + k * term_step, code.load(right + k * line, FLOAT32, side)
                        for n, row in enumerate(rows):
                            factor = code.load(factors + n * row_step, FLOAT32)
                            row.value = code.call("fmuladd", factor, terms, row.value)
                for n, row in enumerate(rows):
                    place = sums + top * sums_line + n * sums_line
                    code.store(place, code.load(place, wide, side) + row.value.to(wide))

        for i in code.range(0, side):
            diagonal = code.where(code.indices(side, INT64) == i, shift.to(wide), 0)
            total = Variable(
                code.call("fmuladd", scale.to(wide), code.load(sums + i * sums_line, wide, side), diagonal)
            )
            for addend, weight in zip(addends[::2], addends[1::2], strict=True):
                with code.when(weight != 0):
                    values = code.load(arena + addend.to(INT64) + i * line, FLOAT32, side).to(wide)
                    total.value = code.call("fmuladd", weight.to(wide), values, total.value)
            code.store(arena + out + i * line, total.value.to(FLOAT32))
        with code.when(mirror >= 0):
            for i in code.range(0, side, TILE):
                for j in code.range(0, side, TILE):
                    source, target = arena + out + i * line + j * 4, arena + mirror + j * line + i * 4
                    tile = [code.load(source + n * line, FLOAT32, TILE) for n in range(TILE)]
                    for n, vector in enumerate(_transposed(tile)):
                        code.store(target + n * line, vector)


def _transposed(rows: list[Value]) -> list[Value]:
    """Four perfect shuffles transpose 16 × 16 values."""
    half = TILE // 2
    low, high = ([lane for i in range(first, first + half) for lane in (i, TILE + i)] for first in (0, half))
    for _ in range(4):
        rows = [rows[i].shuffle(rows[half + i], lanes) for i in range(half) for lanes in (low, high)]
    return rows


def invert_factor(code: Code, side: int) -> None:
    """Replaces the block `LLᵀ` at a task's one offset by `L⁻¹`: the row operations that leave `Lᵀ`, on `I`."""
    line, upper = 4 * side, code.scratch(4 * side * side)
    for task, arena in _tasks(code):
        block = arena + code.load(task, FLOAT64).to(INT64)
        for i in code.range(0, side):
            row = Variable(code.load(block + i * line, FLOAT32, side))
            inverse = Variable((code.indices(side, INT64) == i).to(FLOAT32))
            for k in code.range(0, i):
                factor = -code.load(upper + k * line + i * 4, FLOAT32)
                for x, above in ((row, upper), (inverse, block)):
                    x.value = code.call("fmuladd", factor, code.load(above + k * line, FLOAT32, side), x.value)
            scale = 1 / code.call("sqrt", row.value.lane(i))
            code.store(upper + i * line, row.value * scale)
            code.store(block + i * line, inverse.value * scale)


def move(code: Code, side: int, transposed: bool, inward: bool) -> None:
    """Takes 16 rows of a dense matrix into panels, scaled to unit norm, or back out.

    A task is `top, rows, cols, padded_cols, panels, panel_bytes`.
    """
    source, target = code.record(code.arguments + 16, 2)
    root = code.load(code.arguments + 32, FLOAT32)
    for task, arena in _tasks(code):
        top, rows, cols, padded_cols, panels, panel_bytes = _whole_numbers(code, task, 6)
        for left in code.range(0, padded_cols, TILE):
            i, j = (left, top) if transposed else (top, left)
            tile = arena + panels + j // side * panel_bytes + (i * side + j % side) * 4
            dense = (source if inward else target) + (top * cols + left) * 4
            inside = code.first(cols - left, TILE)
            places = [
                ((dense + k * 4 * cols, inside & (top + k < rows)), (tile + k * 4 * side, None)) for k in range(TILE)
            ]
            reads, writes = zip(*(pair if inward else pair[::-1] for pair in places), strict=True)
            values = [code.load(address, FLOAT32, TILE, mask) for address, mask in reads]
            for (address, mask), x in zip(writes, _transposed(values) if transposed else values, strict=True):
                code.store(address, x * root * root if inward else x, mask)


def run_stages(code: Code) -> None:
    """Takes matrices through a table of stages, each `kernel, tasks, count, grain`. A work item is a worker.

    Every worker has an arena, and takes its turn of the matrices. If there is only one, the threads share each stage.
    """
    stages, stages_end, workers, arenas, arena_bytes, sources, targets, count, size = code.record(code.arguments, 9)
    arguments = code.scratch(40)
    for worker in code.range(code.begin, code.end):
        for matrix in code.range(worker, count, workers):
            source, target = sources + matrix * size * 4, targets + matrix * size * 4
            for i, value in enumerate((arenas + worker * arena_bytes, source, target), 1):
                code.store(arguments + 8 * i, value)
            # The scale itself may overflow, so its root is applied twice. It is NaN if any entry is not finite.
            squares = sum_of_squares(code, source, size, FLOAT32)
            root = 1 / code.call("sqrt", code.call("sqrt", squares)) + (squares - squares)
            code.store(arguments + 32, code.where(squares == 0, 0, root).to(FLOAT32))
            for stage in code.range(stages, stages_end, 32):
                kernel, table, tasks, grain = code.record(stage, 4)
                code.store(arguments, table)
                code.call_address(
                    code.value(PARALLEL_FOR, INT64), code.value(0, INT64), tasks, grain, kernel, arguments
                )
