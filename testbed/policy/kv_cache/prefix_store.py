"""A prefix cache that no request runs in: a second KV tier, or a router's picture of a replica."""

from testbed.policy.eviction.lru import LeastRecentlyUsed
from testbed.policy.kv_cache.blocks import BlockPool, BlockTable
from testbed.policy.kv_cache.keys import BlockKeys
from testbed.policy.request import Request


class PrefixStore:
    """It keeps only blocks that another request could hit, and evicts the least recently stored."""

    def __init__(self, num_blocks: int, block_size: int) -> None:
        self._pool = BlockPool(num_blocks, block_size, LeastRecentlyUsed(), physical=False)

    def available(self, request: Request) -> int:
        return self.cached_tokens(request.keys, request.length - 1)

    def load(self, request: Request, cached: int) -> int:
        return request.computed - cached

    def keep(self, request: Request) -> None:
        self.store(request.keys, request.length - 1)

    def cached_tokens(self, keys: BlockKeys, at_most: int) -> int:
        hit = self._pool.lookup(keys, at_most // self._pool.block_size)
        return hit[-1][1] * self._pool.block_size if hit else 0

    def store(self, keys: BlockKeys, tokens: int) -> None:
        pool = self._pool
        blocks, most = 0, min(tokens // pool.block_size, pool.num_blocks)
        while blocks < most and (span := keys.span(blocks, pool.block_size))[0] is not keys:
            blocks = min(span[1], most)
        if blocks:
            table = BlockTable()
            pool.adopt(table, pool.lookup(keys, blocks))
            pool.grow(table, blocks - table.size)
            pool.register(table, keys, blocks)
            pool.release(table)
