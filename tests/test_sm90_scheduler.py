"""How the SM90 kernel's work is shared out. This needs no GPU."""

from collections import Counter

import pytest

import dmuon_fx as fx
from dmuon_fx.kernels.syrk.product import MatrixBatch, Product, Region
from dmuon_fx.kernels.syrk.sm90.interface import TMA_TILE, ClusterTile
from dmuon_fx.kernels.syrk.sm90.scheduler import usable_clusters, work_table
from dmuon_fx.kernels.syrk.tiled_polar import TiledPolar
from dmuon_fx.kernels.syrk.tiling import lower_triangle


def entries(table):
    for fields in table.reshape(-1, table.shape[-1]).tolist():
        tile, rest = ClusterTile(*fields[: len(ClusterTile._fields)]), fields[len(ClusterTile._fields) :]
        yield tile, list(zip(rest[::2], rest[1::2], strict=True))


@pytest.mark.parametrize("clusters", [1, 7, 66])
@pytest.mark.parametrize(
    "stack", [(3, 768, 1024, False), (1, 2304, 2304, False), (2, 640, 384, True), (2, 256, 9088, False)]
)
def test_every_tma_tile_is_computed_once(stack, clusters):
    for product in TiledPolar([stack], fx.HALLEY).steps:
        if isinstance(product, Product):
            wanted = Counter(
                (matrix, row + i, col + j, first, end)
                for matrix in range(stack[0])
                for row, col, first, end in (product.tiles // TMA_TILE).tolist()
                for i, j in [(0, 0), (1, 0), (1, 1), *[(0, 1)] * (row != col or not product.lower)]
            )
            table, found = work_table(product, clusters), Counter()
            for tile, wg_tiles in entries(table):
                assert tile.width == max(width for _, width in wg_tiles)
                for row, width in wg_tiles:
                    found.update((tile.matrix, row, tile.col + n, tile.first, tile.end) for n in range(width))
                    if width and tile.b_holds_a:
                        assert product.a == product.b and tile.col <= row < tile.col + tile.width
            assert found == wanted
            assert len(table) <= clusters


@pytest.mark.parametrize(("batch", "side"), [(1, 1024), (64, 512), (5, 4096)])
def test_the_busiest_block_has_little_more_than_its_share(batch, side):
    x = MatrixBatch(Region(0), 0, batch, side, 4096)
    table = work_table(
        Product(x, x, MatrixBatch(Region(0), 0, batch, side, side), lower_triangle(side, 128, 4096), lower=True), 66
    )
    tma_tiles = table[..., len(ClusterTile._fields) + 1 :: 2].sum(1).reshape(-1, 2).sum(1)
    assert tma_tiles.max() <= tma_tiles.sum() / 132 + 4


def test_only_sums_too_long_for_the_cache_start_midway():
    for depth, midway in ((1024, False), (16384, True)):
        x = MatrixBatch(Region(0), 0, 40, 1024, depth)
        table = work_table(
            Product(x, x, MatrixBatch(Region(0), 0, 40, 1024, 1024), lower_triangle(1024, 128, depth), lower=True), 66
        )
        skips = {tile.skip for tile, _ in entries(table)}
        assert (skips != {0}) == midway and max(skips) < depth // TMA_TILE


@pytest.mark.slow
@pytest.mark.parametrize(("batch", "side"), [(1, 1280), (23, 1280), (9, 512), (1, 2176)])
def test_no_cluster_tile_writes_what_another_reads(batch, side):
    def tma_tiles(x, matrix, rows, cols):
        if x:
            yield from ((x.region, matrix, *((j, i) if x.transposed else (i, j))) for i in rows for j in cols)

    for p in TiledPolar([(batch, side, max(side, 1536), False)], fx.HALLEY).steps:
        if isinstance(p, Product):
            writers, readers = {}, []
            for number, (tile, wg_tiles) in enumerate(entries(work_table(p, 58))):
                for row, width in wg_tiles:
                    rows, cols, depth = (
                        [row][:width],
                        range(tile.col, tile.col + width),
                        range(tile.first, tile.end),
                    )
                    for x in (p.out, p.out_low):
                        writers |= dict.fromkeys(tma_tiles(x, tile.target, rows, cols), number)
                    for x, lines in ((p.a, rows), (p.a_low, rows), (p.b, cols), (p.b_low, cols)):
                        readers += [(place, number) for place in tma_tiles(x, tile.matrix, lines, depth)]
            assert all(writers.get(place, number) == number for place, number in readers)


@pytest.mark.parametrize(("processors", "clusters"), [(132, 58), (78, 34), (16, 7), (1, 1)])
def test_a_product_leaves_other_streams_a_share_of_any_device(processors, clusters):
    x = MatrixBatch(Region(0), 0, 64, 1024, 1024)
    product = Product(x, x, MatrixBatch(Region(0), 0, 64, 1024, 1024), lower_triangle(1024, 128, 1024), lower=True)
    assert len(work_table(product, usable_clusters(product, processors, spare=1 / 8))) == clusters
    assert usable_clusters(product, processors, spare=0) == max(processors // 2, 1)
