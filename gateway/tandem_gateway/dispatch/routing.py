"""Which replica gets a request. Every gateway works it out alike, so they need share nothing."""

import hashlib
from collections.abc import Iterable, Mapping, Sequence

from tandem_core.contract import BLOCK_TOKENS
from tandem_core.rpc.pool import Replica
from tandem_core.v1.encoder_pb2 import Offer
from tandem_core.v1.gateway_pb2 import Completion

# How many decoders a conversation can be on, and so how many are asked for its prefix.
_HOMES = 3
# A cache is worth a longer queue than the least loaded replica's, but only this much longer.
_LOAD_FACTOR = 1.25
_ENCODER_SLACK, _DECODER_SLACK = 2, 8
# A prefix counts if it is at least two blocks, and this share of the prompt.
_WORTHWHILE_SHARE = 0.25
_AS_GOOD = 0.9


def media_key(offer: Offer) -> bytes:
    """By the largest item, which would cost most to upload again."""
    largest = max(offer.items, key=lambda item: item.source.size_bytes)
    return offer.namespace + largest.source.digest


def conversation_key(completion: Completion, offer: Offer) -> bytes:
    """The same for every turn, and for every question that opens with one picture."""
    turns = completion.messages
    opening = next((turn for turn in turns if turn.role == "user"), turns[0])
    if any(part.HasField("media") for part in opening.parts):
        return offer.namespace + offer.items[0].source.digest
    return offer.namespace + hashlib.sha256(opening.SerializeToString()).digest()


def encoder_for(key: bytes, replicas: Sequence[Replica]) -> Replica:
    return _ranked(key, _not_overloaded(replicas, _ENCODER_SLACK))[0]


def homes_of(key: bytes, replicas: Sequence[Replica]) -> list[Replica]:
    return _ranked(key, replicas)[:_HOMES]


def decoder_for(
    replicas: Sequence[Replica], cached: Mapping[Replica, int], prompt_tokens: int
) -> Replica:
    """`cached` has the conversation's homes, with the tokens of it that each one holds."""
    usable = _not_overloaded(replicas, _DECODER_SLACK)
    homes = [replica for replica in cached if replica in usable] or usable
    longest = max(cached.get(replica, 0) for replica in homes)
    if longest >= max(2 * BLOCK_TOKENS, _WORTHWHILE_SHARE * prompt_tokens):
        homes = [replica for replica in homes if cached[replica] >= _AS_GOOD * longest]
    return min(homes, key=lambda replica: replica.load)


def _ranked(key: bytes, replicas: Iterable[Replica]) -> list[Replica]:
    """Rendezvous hashing: a replica that joins or leaves moves only its own share of the keys."""
    return sorted(replicas, key=lambda m: hashlib.sha256(key + m.address.encode()).digest())


def _not_overloaded(replicas: Sequence[Replica], slack: int) -> list[Replica]:
    bound = _LOAD_FACTOR * min(replica.load for replica in replicas) + slack
    return [replica for replica in replicas if replica.load <= bound]
