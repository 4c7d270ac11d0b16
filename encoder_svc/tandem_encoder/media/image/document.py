"""Chooses the pages of a PDF or a TIFF. Each page then goes on as an image of its own."""

from collections.abc import Callable
from dataclasses import dataclass, replace

from tandem_core.api import pages
from tandem_core.errors import InvalidMedia, naming_media_item
from tandem_encoder.media.types import MediaLimits, MediaProbe


class LostPage(Exception):
    """The document lists the page, but its data is missing or damaged."""


@dataclass(frozen=True, slots=True)
class Document:
    format: str
    page_count: int
    probe_page: Callable[[int], MediaProbe]  # Takes a number from 1. May raise LostPage.
    warnings: tuple[str, ...] = ()  # About the whole file.

    def probe(self, wanted: str, limits: MediaLimits) -> list[MediaProbe]:
        """`wanted` is the `pages` option. The first probe has the warnings about the whole file."""
        numbers = pages.chosen(wanted, self.page_count)
        limits.check_page_count(len(numbers))
        probes, lost = [], []
        for number in numbers:
            try:
                with naming_media_item(f"page {number}"):
                    probe = self.probe_page(number)
            except LostPage:
                lost.append(number)
                continue
            warnings = tuple(f"Page {number}: {warning}" for warning in probe.warnings)
            probes.append(
                replace(probe, page=number, page_count=self.page_count, warnings=warnings)
            )
        warnings = self.warnings
        if lost:
            damage = (
                f"The {self.format} is truncated or damaged, and these pages cannot be read: "
                f"{pages.as_text(lost)}."
            )
            if len(lost) >= len(probes):
                raise InvalidMedia(f"{damage} Choose others with pages.")
            warnings += (damage,)
        probes[0] = replace(probes[0], warnings=warnings + probes[0].warnings)
        return probes
