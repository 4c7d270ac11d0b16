"""Load under faults: kills, freezes, a bad network and an upgrade."""
