"""Chooses a replica for a request. All gateways hash alike, so they share no state."""

import hashlib
from collections.abc import Iterable, Mapping, Sequence

from tandem_core.contract import BLOCK_TOKENS
from tandem_core.rpc.pool import Replica
from tandem_core.v1.gateway_pb2 import Completion
from tandem_gateway.media.items import RequestMedia

# A conversation goes to one of this many decoders. Each is asked how much of it is cached there.
_PREFERRED_DECODERS = 3
# A replica is skipped, even with a cache hit, if its load is over factor * lowest load + slack.
_LOAD_FACTOR = 1.25
_ENCODER_SLACK, _DECODER_SLACK = 2, 8
# A cached prefix matters if it has at least two blocks, and at least this share of the prompt.
_MIN_CACHED_SHARE = 0.25
# A prefix that has this share of the longest one is treated as equal to it.
_TIE_SHARE = 0.9


def media_key(media: RequestMedia) -> bytes:
    """Uses the largest item, because that one costs the most to upload again."""
    largest = max(media.items, key=lambda item: item.source.size_bytes)
    return media.namespace + largest.source.digest


def conversation_key(completion: Completion, media: RequestMedia) -> bytes:
    """Equal for all turns of a conversation, and for conversations that start with one image."""
    messages = completion.messages
    first = next((message for message in messages if message.role == "user"), messages[0])
    if any(part.HasField("media") for part in first.parts):
        return media.namespace + media.items[0].source.digest
    return media.namespace + hashlib.sha256(first.SerializeToString()).digest()


def encoder_for(key: bytes, replicas: Sequence[Replica]) -> Replica:
    return _ranked(key, _not_overloaded(replicas, _ENCODER_SLACK))[0]


def preferred_decoders(key: bytes, replicas: Sequence[Replica]) -> list[Replica]:
    return _ranked(key, replicas)[:_PREFERRED_DECODERS]


def decoder_for(
    replicas: Sequence[Replica], cached: Mapping[Replica, int], prompt_tokens: int
) -> Replica:
    """`cached` maps each preferred decoder to the number of prompt tokens in its prefix cache."""
    usable = _not_overloaded(replicas, _DECODER_SLACK)
    best = [replica for replica in cached if replica in usable] or usable
    longest = max(cached.get(replica, 0) for replica in best)
    if longest >= max(2 * BLOCK_TOKENS, _MIN_CACHED_SHARE * prompt_tokens):
        best = [replica for replica in best if cached[replica] >= _TIE_SHARE * longest]
    return min(best, key=lambda replica: replica.load)


def _ranked(key: bytes, replicas: Iterable[Replica]) -> list[Replica]:
    """Rendezvous hashing: a replica that joins or leaves moves only its own share of the keys."""
    return sorted(replicas, key=lambda each: hashlib.sha256(key + each.address.encode()).digest())


def _not_overloaded(replicas: Sequence[Replica], slack: int) -> list[Replica]:
    limit = _LOAD_FACTOR * min(replica.load for replica in replicas) + slack
    return [replica for replica in replicas if replica.load <= limit]
