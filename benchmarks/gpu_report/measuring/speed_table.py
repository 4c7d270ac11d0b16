"""The names in the speed table, which Tandem's jobs and transformers' job fill together."""

TITLE, PREFILL, TOWER = "Work", "Prefill", "The tower, for a photo"


def decode(batch: int) -> str:
    return f"A decode step at batch {batch}"
