"""How the SM90 kernel's work is shared out. This needs no GPU."""

from collections import Counter

import pytest

import dmuon_fx as fx
from dmuon_fx.kernels.syrk.product import Plane, Product, Region
from dmuon_fx.kernels.syrk.sm90.patches import BOX, Patch, work_table
from dmuon_fx.kernels.syrk.tiled_polar import TiledPolar
from dmuon_fx.kernels.syrk.tiling import lower_triangle


def entries(table):
    for fields in table.reshape(-1, table.shape[-1]).tolist():
        patch, rest = Patch(*fields[: len(Patch._fields)]), fields[len(Patch._fields) :]
        yield patch, list(zip(rest[::2], rest[1::2], strict=True))


@pytest.mark.parametrize("clusters", [1, 7, 66])
@pytest.mark.parametrize(
    "stack", [(3, 768, 1024, False), (1, 2304, 2304, False), (2, 640, 384, True), (2, 256, 9088, False)]
)
def test_every_box_is_computed_once(stack, clusters):
    for product in TiledPolar([stack], fx.HALLEY).steps:
        if isinstance(product, Product):
            wanted = Counter(
                (matrix, row + i, col + j, first, end)
                for matrix in range(stack[0])
                for row, col, first, end in (product.tiles // BOX).tolist()
                for i, j in [(0, 0), (1, 0), (1, 1), *[(0, 1)] * (row != col or not product.lower)]
            )
            table, found = work_table(product, clusters), Counter()
            for patch, strips in entries(table):
                assert patch.width == max(width for _, width in strips)
                for row, width in strips:
                    found.update((patch.matrix, row, patch.col + n, patch.first, patch.end) for n in range(width))
                    if width and patch.b_holds_a:
                        assert product.a == product.b and patch.col <= row < patch.col + patch.width
            assert found == wanted
            assert len(table) <= clusters


@pytest.mark.parametrize(("batch", "side"), [(1, 1024), (64, 512), (5, 4096)])
def test_the_busiest_block_has_little_more_than_its_share(batch, side):
    x = Plane(Region(0), 0, batch, side, 4096)
    table = work_table(
        Product(x, x, Plane(Region(0), 0, batch, side, side), lower_triangle(side, 128, 4096), lower=True), 66
    )
    boxes = table[..., len(Patch._fields) + 1 :: 2].sum(1).reshape(-1, 2).sum(1)
    assert boxes.max() <= boxes.sum() / 132 + 4


def test_only_sums_too_long_for_the_cache_start_midway():
    for depth, midway in ((1024, False), (16384, True)):
        x = Plane(Region(0), 0, 40, 1024, depth)
        table = work_table(
            Product(x, x, Plane(Region(0), 0, 40, 1024, 1024), lower_triangle(1024, 128, depth), lower=True), 66
        )
        skips = {patch.skip for patch, _ in entries(table)}
        assert (skips != {0}) == midway and max(skips) < depth // BOX


@pytest.mark.parametrize(("batch", "side"), [(1, 1280), (23, 1280), (9, 512)])
def test_no_patch_writes_what_another_reads(batch, side):
    def boxes(plane, matrix, rows, cols):
        if plane:
            yield from ((plane.region, matrix, *((j, i) if plane.transposed else (i, j))) for i in rows for j in cols)

    for p in TiledPolar([(batch, side, 1536, False)], fx.HALLEY).steps:
        if isinstance(p, Product):
            writers, readers = {}, []
            for number, (patch, strips) in enumerate(entries(work_table(p, 58))):
                for row, width in strips:
                    rows, cols, depth = (
                        [row][:width],
                        range(patch.col, patch.col + width),
                        range(patch.first, patch.end),
                    )
                    for plane in (p.out, p.out_low):
                        writers |= dict.fromkeys(boxes(plane, patch.target, rows, cols), number)
                    for plane, lines in ((p.a, rows), (p.a_low, rows), (p.b, cols), (p.b_low, cols)):
                        readers += [(box, number) for box in boxes(plane, patch.matrix, lines, depth)]
            assert all(writers.get(box, number) == number for box, number in readers)
