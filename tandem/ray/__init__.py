"""A stage for Ray Data. `import tandem` does not import it, because Ray is an extra."""

from tandem.batch.extras import require

require("ray.data", "ray", "tandem.ray")

from tandem.ray.captioner import Captioner  # noqa: E402

__all__ = ["Captioner"]
