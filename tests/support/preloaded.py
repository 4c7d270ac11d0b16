"""What the tiers import, in the order that their commands do."""

import importlib
import os

os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")
for module in (
    "tandem.cli",
    "tandem_gateway.server",
    "tandem_decoder.server",
    "tandem_encoder.server",
    "tandem_encoder.families.smolvlm.tower",
    "tandem_encoder.families.qwen.tower",
    "tandem_encoder.families.internvl.tower",
    "tandem_encoder.families.glm.tower",
):
    importlib.import_module(module)
