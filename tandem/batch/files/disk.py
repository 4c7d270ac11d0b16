"""Limits the bytes that a job keeps on disk. Only fsspec's event loop changes its state."""

import asyncio


class DiskBudget:
    def __init__(self, limit_bytes: int) -> None:
        self.limit_bytes = limit_bytes
        self._used = 0
        self._turn = asyncio.Lock()  # It is fair, so small files cannot starve a large one.
        self._freed = asyncio.Event()

    @property
    def has_room(self) -> bool:
        return self._used < self.limit_bytes and not self._turn.locked()

    def try_take(self, size: int, held: int) -> bool:
        """`held` is what the caller has taken before. If no one else holds any, all sizes fit."""
        fits = self._used + size <= self.limit_bytes and not self._turn.locked()
        if fits := fits or (self._used == held and (held > 0 or not self._turn.locked())):
            self._used += size
        return fits

    async def take(self, size: int) -> None:
        """The caller must hold nothing, or two callers could wait for each other."""
        async with self._turn:
            while self._used and self._used + size > self.limit_bytes:
                self._freed.clear()
                await self._freed.wait()
            self._used += size

    def give_back(self, size: int) -> None:
        self._used -= size
        self._freed.set()
