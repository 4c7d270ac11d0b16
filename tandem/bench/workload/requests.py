"""Builds a run's requests and their schedule, before timing starts."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from itertools import accumulate, cycle
from random import Random

from tandem.bench.workload import synthetic
from tandem.bench.workload.files import File, Item, Kind


@dataclass(frozen=True, slots=True)
class Request:
    kind: Kind
    items: tuple[Item, ...]
    text: str


@dataclass(frozen=True, slots=True, kw_only=True)
class Workload:
    """The fields are the command's flags."""

    seed: int
    num_prompts: int
    num_warmups: int
    request_rate: float | None
    max_concurrency: int | None
    mix: Mapping[Kind, float]
    files: Sequence[File]
    prompt: str | None
    input_len: int
    output_len: int
    images_per_prompt: int
    image_size: synthetic.Size
    video_size: synthetic.Size
    video_seconds: float

    def counts(self) -> Counter[Kind]:
        """Requests of each kind, by the largest remainder method. Sampling would miss the mix."""
        total = sum(self.mix.values())
        exact = {kind: self.num_prompts * (share / total) for kind, share in self.mix.items()}
        counts = Counter({kind: int(count) for kind, count in exact.items()})
        by_remainder = sorted(exact, key=lambda kind: counts[kind] - exact[kind])
        counts.update(by_remainder[: self.num_prompts - counts.total()])
        return counts

    def requests(self) -> Iterator[Request]:
        kinds = list(self.counts().elements())
        self._rng("order").shuffle(kinds)
        return self._make_requests(kinds, self.files, self._rng("requests"))

    def warm_ups(self) -> Iterator[Request]:
        """Warm-ups take files from the end, so timed requests reuse them as late as possible."""
        kinds = [kind for kind in self.mix for _ in range(self.num_warmups)]
        return self._make_requests(kinds, self.files[::-1], self._rng("warm-ups"))

    def due_times_s(self) -> list[float] | None:
        """A Poisson process from 0. None if there is no request rate."""
        if self.request_rate is None:
            return None
        rng = self._rng("times")
        gaps = (rng.expovariate(self.request_rate) for _ in range(self.num_prompts - 1))
        return list(accumulate(gaps, initial=0.0))

    def items_in(self, kind: Kind) -> int:
        return {"text": 0, "image": self.images_per_prompt, "video": 1}[kind]

    def _rng(self, purpose: str) -> Random:
        return Random(f"{self.seed} {purpose}")

    def _make_requests(
        self, kinds: Sequence[Kind], files: Sequence[File], rng: Random
    ) -> Iterator[Request]:
        read = cache(File.read)
        by_kind = {kind: cycle([file for file in files if file.kind == kind]) for kind in self.mix}
        for kind in kinds:
            items = []
            for _ in range(self.items_in(kind)):
                file = next(by_kind[kind], None)  # None if the user gave no file of this kind.
                items.append(read(file) if file else self._random_item(kind, rng))
            text = synthetic.prompt(rng, self.input_len) if self.prompt is None else self.prompt
            yield Request(kind, tuple(items), text)

    def _random_item(self, kind: Kind, rng: Random) -> Item:
        if kind == "image":
            picture = synthetic.picture(rng, self.image_size)
            return Item(kind, "A drawn image", "image/jpeg", picture)
        clip = synthetic.clip(rng, self.video_size, self.video_seconds)
        return Item(kind, "A drawn video", "video/mp4", clip)
