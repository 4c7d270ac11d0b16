"""What a server answers, beside what transformers computes for the same conversations.

Nothing here may use the tiers' layouts, positions, pixels or tokenizers, or a fault in those
would be on both sides of the comparison.
"""
